"""A new kind of tower and a model that has it, in one file."""

import dataclasses

import jax

from siglip_jax.models.config import ImageConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.layers import Linear
from siglip_jax.models.pixels import signed
from siglip_jax.models.towers.base import Features, Tower, tower_for


@dataclasses.dataclass(frozen=True)
class LinesConfig(ImageConfig):
    kind = "lines"
    width: int


@tower_for(LinesConfig)
class LinesTower(Tower):
    def __init__(self, weights, config, compute, width):
        super().__init__(weights, config, compute, width)
        self.lines = Linear(weights / "lines", 3 * config.size, width)

    def features(self, pixels, keys=None):
        lines = self.lines(jax.lax.collapse(signed(pixels), 2))
        return Features(lines.mean(1), lines)


MODEL = ModelConfig(LinesConfig(8, 5), TextTowerConfig(12, 300, 8, 1, 2, 16))
