"""BERT (arXiv 1810.04805) as a text tower: masked attention, and a head on the first token."""

import jax
import jax.numpy as jnp

from siglip_jax.models.config import BertConfig
from siglip_jax.models.fsdp import gathered, look_up
from siglip_jax.models.layers import Keys, fold_in
from siglip_jax.models.towers.base import TEXT_LAYERS, tower_for
from siglip_jax.models.towers.text import TextTower
from siglip_jax.models.transformer import padding_last

PAD_ID = 0


@tower_for(BertConfig)
class BertTower(TextTower):
    """It has the weights of SigLIP's tower, but its `norm` comes before the layers."""

    def __call__(self, tokens: jax.Array, keys: Keys = None) -> jax.Array:
        head = gathered(self.head, self.compute)
        positions = gathered(self.positions[...], self.compute)[: tokens.shape[1]]
        x = self.norm(look_up(self.tokens[...], tokens, self.compute) + positions)
        x, order, lengths = padding_last(x.astype(self.compute.dtype), tokens == PAD_ID)
        x = self.layers(x, fold_in(keys, TEXT_LAYERS), lengths)
        return head(jnp.take_along_axis(x, order.argmin(1, keepdims=True), axis=1)[:, 0])
