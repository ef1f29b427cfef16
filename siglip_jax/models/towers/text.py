"""SigLIP's text tower: an unmasked transformer, with a head on its last position."""

import jax

from siglip_jax.errors import require
from siglip_jax.models.config import Compute, TextTowerConfig
from siglip_jax.models.fsdp import gathered, look_up
from siglip_jax.models.layers import Keys, LayerNorm, Linear, fold_in, table
from siglip_jax.models.parameters import Scope
from siglip_jax.models.towers.base import TEXT_LAYERS, Tower, tower_for
from siglip_jax.models.transformer import Layers


@tower_for(TextTowerConfig)
class TextTower(Tower):
    def __init__(self, weights: Scope, config: TextTowerConfig, compute: Compute, width: int):
        super().__init__(weights, config, compute, width)
        self.tokens = table(weights, "tokens", config.vocab_size, config.width)
        self.positions = table(weights, "positions", config.length, config.width)
        self.layers = Layers(weights / "layers", config, compute)
        self.norm = LayerNorm(weights / "norm", config)
        self.head = Linear(weights / "head", config.width, width)

    def __call__(self, tokens: jax.Array, keys: Keys = None) -> jax.Array:
        require(
            tokens.shape[1:] == (self.config.length,),
            f"tokens have shape {list(tokens.shape)}; this model is pooled at its last "
            f"position, so pad them to [N, {self.config.length}]",
        )
        positions, head = gathered((self.positions[...], self.head), self.compute)
        x = look_up(self.tokens[...], tokens, self.compute) + positions
        last = self.layers.last_position(x.astype(self.compute.dtype), fold_in(keys, TEXT_LAYERS))
        return head(self.norm(last))
