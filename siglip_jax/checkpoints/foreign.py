"""What the readers of other libraries' checkpoints have in common."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from siglip_jax.checkpoints.naming import Naming
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.checkpoints.tensors import Tensors
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError


class Checkpoint(NamedTuple):
    spec: ModelSpec
    naming: Naming
    open_tensors: Callable[[], Tensors]  # deferred, since it may download them


class Backbone(NamedTuple):
    """One pretrained tower."""

    config: Any
    read_weights: Callable[[], dict[str, np.ndarray]]  # all but those that are to be drawn anew
    tokenizer: Tokenizer | None = None
    resample: str = "bilinear"


def require_settings(
    source: object, settings: Mapping[str, Any], supported: Mapping[str, Any]
) -> None:
    """Refuse settings under which we would silently compute something else. Unset ones pass."""
    for name, value in supported.items():
        if settings.get(name) not in (None, value):
            raise UserError(
                f"{source} has {name} = {settings[name]!r}, and only {value!r} is supported"
            )


def naflex_error(source: object) -> UserError:
    return UserError(
        f"{source} is a NaFlex model, which is not supported; use one of a fixed resolution, "
        "such as google/siglip2-base-patch16-224"
    )
