"""Image-text contrastive learning in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from siglip_jax.inference import Model, load

__all__ = ["Model", "load"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `import siglip_jax.losses` does not load Flax and the input libraries.
    if name in __all__:
        from siglip_jax import inference

        return getattr(inference, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
