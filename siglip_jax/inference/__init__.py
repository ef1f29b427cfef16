"""Using a trained model: `load`, and the `Model` that it returns."""

from siglip_jax.inference.loading import load
from siglip_jax.inference.model import Model

__all__ = ["Model", "load"]
