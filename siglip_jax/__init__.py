"""Image-text contrastive learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from siglip_jax.errors import explain_missing_module

if TYPE_CHECKING:
    from siglip_jax.inference import Model, load
    from siglip_jax.train.fit import fit

__all__ = ["Model", "fit", "load"]
_MODULES = {"Model": "inference", "fit": "train.fit", "load": "inference"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `import siglip_jax.losses` does not load Flax and the input libraries.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise explain_missing_module(error) from None
