"""From what callers pass as pixels to what a tower computes on."""

import jax
import jax.numpy as jnp

from siglip_jax.errors import require
from siglip_jax.models.config import ResNetConfig, VitConfig


def are_pixels(values: jax.Array) -> bool:
    return values.dtype == jnp.uint8 or jnp.issubdtype(values.dtype, jnp.floating)


def checked_pixels(pixels: jax.Array, size: int) -> jax.Array:
    wanted = f"this model takes [N, {size}, {size}, 3], as uint8 or as floats in [-1, 1]"
    require(hasattr(pixels, "dtype"), f"the input is a {type(pixels).__name__}; {wanted}")
    usable = pixels.shape[1:] == (size, size, 3) and are_pixels(pixels)
    require(usable, f"pixels are {pixels.dtype}{list(pixels.shape)}; {wanted}")
    return jnp.asarray(pixels)


def signed(pixels: jax.Array) -> jax.Array:
    """In [−1, 1]."""
    return pixels.astype(jnp.float32) / 127.5 - 1 if pixels.dtype == jnp.uint8 else pixels


def standardised(pixels: jax.Array, config: ResNetConfig | VitConfig) -> jax.Array:
    unit = (signed(checked_pixels(pixels, config.size)) + 1) / 2
    return (unit - jnp.array(config.pixel_mean)) / jnp.array(config.pixel_std)
