"""From what callers pass as pixels to what a tower computes on."""

import jax
import jax.numpy as jnp

from siglip_jax.errors import UserError
from siglip_jax.models.config import ResNetConfig, VitConfig


def checked_pixels(pixels: jax.Array, size: int) -> jax.Array:
    usable = pixels.dtype == jnp.uint8 or jnp.issubdtype(pixels.dtype, jnp.floating)
    if pixels.shape[1:] != (size, size, 3) or not usable:
        raise UserError(
            f"pixels are {pixels.dtype}{list(pixels.shape)}; this model takes "
            f"[N, {size}, {size}, 3], as uint8 or as floats in [-1, 1]"
        )
    return jnp.asarray(pixels)


def signed(pixels: jax.Array) -> jax.Array:
    """In [−1, 1]."""
    return pixels.astype(jnp.float32) / 127.5 - 1 if pixels.dtype == jnp.uint8 else pixels


def standardised(pixels: jax.Array, config: ResNetConfig | VitConfig) -> jax.Array:
    return ((signed(pixels) + 1) / 2 - jnp.array(config.pixel_mean)) / jnp.array(config.pixel_std)
