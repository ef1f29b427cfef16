"""The library's own towers as a network to train."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from siglip_jax.models.config import Compute, ModelConfig
from siglip_jax.models.layers import Keys
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import Weights, build, init_weights, weight_shapes


@dataclass(frozen=True)
class Towers:
    config: ModelConfig

    @property
    def width(self) -> int:
        return self.config.width

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return weight_shapes(self.config)

    def init(self, key: Array) -> Weights:
        return init_weights(self.config, key)

    def is_parameter(self, name: str) -> bool:
        return "/running_" not in name

    def build(self, weights: Weights, compute: Compute, key: Array | None = None) -> SigLIP:
        return build(self.config, weights, compute)

    def encode(
        self, model: SigLIP, tower: str, inputs: Any, keys: Keys, valid: Array | None = None
    ) -> tuple[Array, Weights]:
        encoder = getattr(model, tower)
        if valid is None or not hasattr(encoder, "with_batch_statistics"):
            return encoder(inputs, keys), {}
        embeddings, running = encoder.with_batch_statistics(inputs, valid)
        return embeddings, {f"{tower}/{name}": array for name, array in running.items()}
