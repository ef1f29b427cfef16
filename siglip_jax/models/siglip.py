"""Two towers: by default those of SigLIP (arXiv 2303.15343) and SigLIP 2 (arXiv 2502.14786)."""

from typing import Any

import jax
from flax import nnx

from siglip_jax.models.bert import BertTower
from siglip_jax.models.config import PLAIN, Compute, ModelConfig
from siglip_jax.models.layers import Keys, under
from siglip_jax.models.parameters import Weights, init_weights
from siglip_jax.models.resnet import ResNetTower
from siglip_jax.models.towers import ImageTower, TextTower, VitTower

IMAGE_TOWERS: dict[str, Any] = {"siglip": ImageTower, "vit": VitTower, "resnet": ResNetTower}
TEXT_TOWERS: dict[str, Any] = {"siglip": TextTower, "bert": BertTower}


class SigLIP(nnx.Module):
    """Both towers, with the logits' scale t = exp(`log_scale`) and `bias` b.

    Give `rngs` for fresh weights, or `weights`. Embeddings are [N, config.width], in the compute
    dtype, and not normalised. Dropout and patch dropping happen only in a call with `keys`, one
    PRNG key per example; what happens to an example depends on its key alone.
    """

    def __init__(
        self,
        config: ModelConfig,
        compute: Compute = PLAIN,
        *,
        rngs: nnx.Rngs | None = None,
        weights: Weights | None = None,
    ):
        if weights is None:
            if rngs is None:
                raise TypeError("SigLIP needs rngs= or weights=")
            weights = init_weights(config, rngs.params())
        self.config = config
        self.image = IMAGE_TOWERS[config.image.kind](under("image", weights), config.image, compute)
        self.text = TEXT_TOWERS[config.text.kind](under("text", weights), config.text, compute)
        self.log_scale = nnx.Param(weights["log_scale"])
        self.bias = nnx.Param(weights["bias"])

    def encode_image(self, pixels: jax.Array, *, keys: Keys = None) -> jax.Array:
        """Embed [N, size, size, 3] pixels: uint8, or floats that are already in [−1, 1]."""
        return self.image(pixels, keys)

    def encode_text(self, tokens: jax.Array, *, keys: Keys = None) -> jax.Array:
        """Embed [N, length] token ids, padded to the full length."""
        return self.text(tokens, keys)
