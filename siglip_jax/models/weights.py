"""A model as plain named arrays, which is how it is trained, sharded and stored."""

import dataclasses

import jax
import numpy as np

from siglip_jax.errors import UserError
from siglip_jax.models.config import PLAIN, Compute, ImageTowerConfig, ModelConfig, TowerConfig
from siglip_jax.models.parameters import Weights
from siglip_jax.models.siglip import SigLIP, declarations
from siglip_jax.models.towers.base import tower_shapes


def init_weights(config: ModelConfig, key: jax.Array) -> Weights:
    """Fresh weights, with t = 10 and b = −10."""
    return declarations(config).draw(key)


def weight_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    return declarations(config).shapes()


def trunk_shapes(tower: TowerConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """Of one tower without its projection head."""
    return {name: shape for name, shape in tower_shapes(tower, 1).items() if "/head/" not in name}


def build(config: ModelConfig, weights: Weights, compute: Compute = PLAIN) -> SigLIP:
    """The module around `weights`. Pure and cheap: call it inside `jit` and `grad`."""
    return SigLIP(config, compute, weights=weights)


def resize_positions(
    config: ModelConfig, weights: Weights, size: int
) -> tuple[ModelConfig, Weights]:
    """The model for images of `size` pixels, its position embeddings resampled bilinearly."""
    old, new = config.image, dataclasses.replace(config.image, size=size)
    positions = {}
    if isinstance(old, ImageTowerConfig) and isinstance(new, ImageTowerConfig):
        positions["image/positions"] = resampled_positions(weights["image/positions"], old, new)
    elif trunk_shapes(old) != trunk_shapes(new):
        raise UserError(f"the weights of a {old.kind} tower cannot be adapted to another size")
    return dataclasses.replace(config, image=new), weights | positions


def resampled_positions(
    positions: jax.Array | np.ndarray, old: ImageTowerConfig, new: ImageTowerConfig
) -> jax.Array:
    grid = positions.reshape(old.grid, old.grid, old.width)
    resized = jax.image.resize(grid, (new.grid, new.grid, new.width), "bilinear")
    return resized.reshape(new.length, new.width)
