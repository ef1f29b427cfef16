"""A ViT that is pooled at a class token, as in ViT, MAE and DINOv2."""

import jax
import jax.numpy as jnp
from jax.nn import initializers

from siglip_jax.models.config import Compute, VitConfig
from siglip_jax.models.fsdp import gathered
from siglip_jax.models.layers import Keys, fold_in, image_head
from siglip_jax.models.parameters import Scope
from siglip_jax.models.pixels import standardised
from siglip_jax.models.towers.base import IMAGE_LAYERS, Features, tower_for
from siglip_jax.models.towers.image import PatchTransformer


@tower_for(VitConfig)
class VitTower(PatchTransformer):
    def __init__(self, weights: Scope, config: VitConfig, compute: Compute, width: int):
        super().__init__(weights, config, compute, width)
        self.class_token = weights.param("class", (config.width,), initializers.normal(0.02))
        if config.layer_scale:  # The layers use whatever gains they find.
            for name in ("layers/attention_gain", "layers/mlp_gain"):
                weights.array(name, (config.depth, config.width), initializers.ones)
        self.head = image_head(weights, config.width, width)

    def __call__(self, pixels: jax.Array, keys: Keys = None) -> jax.Array:
        head, x = gathered(self.head, self.compute), self._embed(pixels, keys)
        return head(self.norm(self.layers.last_position(x, fold_in(keys, IMAGE_LAYERS))))

    def features(self, pixels: jax.Array, keys: Keys = None) -> Features:
        x = self.encode(self._embed(pixels, keys), keys)
        return Features(gathered(self.head, self.compute)(x[:, -1]), x[:, :-1])

    def _embed(self, pixels: jax.Array, keys: Keys) -> jax.Array:
        """The class token goes last, where the last layer costs least."""
        x = self.embed_patches(self.cut(standardised(pixels, self.config)), keys)
        token = jnp.broadcast_to(self.class_token[...].astype(x.dtype), x[:, :1].shape)
        return jnp.concatenate([x, token], axis=1)
