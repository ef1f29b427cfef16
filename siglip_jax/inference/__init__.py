"""Using a trained model: `load`, and the `Model` that it returns."""

from siglip_jax.inference.model import Model, load

__all__ = ["Model", "load"]
