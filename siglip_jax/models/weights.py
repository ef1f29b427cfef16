"""A model as plain named arrays, which is how it is trained, sharded and stored."""

import dataclasses

import jax

from siglip_jax.models.config import PLAIN, Compute, ModelConfig, ResNetConfig
from siglip_jax.models.parameters import Weights, init_weights, weight_shapes
from siglip_jax.models.siglip import SigLIP

__all__ = ["Weights", "build", "init_weights", "resize_positions", "weight_shapes"]


def build(config: ModelConfig, weights: Weights, compute: Compute = PLAIN) -> SigLIP:
    """The module around `weights`. Pure and cheap: call it inside `jit` and `grad`."""
    return SigLIP(config, compute, weights=weights)


def resize_positions(
    config: ModelConfig, weights: Weights, size: int
) -> tuple[ModelConfig, Weights]:
    """The model for images of `size` pixels, its position embeddings resampled bilinearly."""
    old, new = config.image, dataclasses.replace(config.image, size=size)
    if isinstance(old, ResNetConfig) or isinstance(new, ResNetConfig):  # It has no positions.
        return dataclasses.replace(config, image=new), weights
    grid = weights["image/positions"].reshape(old.grid, old.grid, old.width)
    resized = jax.image.resize(grid, (new.grid, new.grid, new.width), "bilinear")
    positions = {"image/positions": resized.reshape(new.length, new.width)}
    return dataclasses.replace(config, image=new), weights | positions
