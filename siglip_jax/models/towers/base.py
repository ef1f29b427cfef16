"""What all towers have in common, and which tower a config describes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from siglip_jax.errors import require
from siglip_jax.models.config import IMAGE_KINDS, TEXT_KINDS, Compute, TowerConfig
from siglip_jax.models.layers import Keys
from siglip_jax.models.parameters import Scope

# Where an example's key is used. They differ, so one key may serve a picture and its caption.
PATCH_DROP, PATCH_DROPOUT, IMAGE_LAYERS, TEXT_LAYERS = range(4)


class Features(NamedTuple):
    pooled: jax.Array  # [N, embedding width], not normalised
    patches: jax.Array  # [N, patches, tower width], row by row


class Tower(nnx.Module):
    """An image tower defines `features`, a text tower `__call__`. Embeddings are `width` wide."""

    def __init__(self, weights: Scope, config: Any, compute: Compute, width: int):
        self.config = config
        self.compute = compute

    def __call__(self, inputs: Any, keys: Keys = None) -> jax.Array:
        return self.features(inputs, keys).pooled

    def features(self, inputs: Any, keys: Keys = None) -> Features:
        """The embeddings, and the patch features that they were pooled from, in one pass."""
        raise NotImplementedError(f"{type(self).__name__} gives no patch features")


T = TypeVar("T", bound=type[Tower])
TOWER_CLASSES: dict[type[TowerConfig], type[Tower]] = {}


def tower_for(config: type[TowerConfig]) -> Callable[[T], T]:
    """Decorates the tower that `config` describes. Models of its `kind` then build and load."""

    def add(tower: T) -> T:
        kinds = IMAGE_KINDS if config.side == "image" else TEXT_KINDS
        other = kinds.get(config.kind, config).__name__  # By name: a notebook defines it again.
        require(other == config.__name__, f"{other} already has the kind {config.kind!r}")
        kinds[config.kind], TOWER_CLASSES[config] = config, tower
        return tower

    return add


def build_tower(weights: Scope, config: TowerConfig, compute: Compute, width: int) -> Tower:
    return TOWER_CLASSES[type(config)](weights, config, compute, width)


def tower_shapes(config: TowerConfig, width: int) -> dict[str, jax.ShapeDtypeStruct]:
    build_tower((weights := Scope(declared={})) / config.side, config, Compute(), width)
    return weights.shapes()
