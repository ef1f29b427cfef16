"""Finding again the very model that stored embeddings came from."""

import os

from siglip_jax.errors import UserError, require
from siglip_jax.inference import Model, load


def lasting_name(name: str) -> str:
    """A name that opens the same MODEL from any working directory."""
    return os.path.abspath(name) if os.path.exists(name) else name


def load_pinned(name: str, fingerprint: str, store: str, command: str) -> Model:
    """Refuses any other model. `store` is what holds the embeddings; `command` makes another."""
    try:
        model = load(name)
    except UserError as error:
        raise UserError(f"{error} (if the {store}'s model has moved, give --model)") from error
    require(
        model.fingerprint == fingerprint,
        f"{name} has changed since the {store} was made, or is another model; "
        f"run `{command}` into a new folder",
    )
    return model
