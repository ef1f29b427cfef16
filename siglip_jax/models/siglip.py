"""Two towers: by default those of SigLIP (arXiv 2303.15343) and SigLIP 2 (arXiv 2502.14786)."""

import functools
import math
from typing import Any

import jax
from flax import nnx
from jax.nn.initializers import constant

from siglip_jax.models.config import PLAIN, Compute, ModelConfig
from siglip_jax.models.layers import Keys
from siglip_jax.models.parameters import Scope, Weights
from siglip_jax.models.towers.base import build_tower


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
        weights: Weights | Scope | None = None,
    ):
        if weights is None:
            if rngs is None:
                raise TypeError("SigLIP needs rngs= or weights=")
            weights = declarations(config).draw(rngs.params())
        scope = weights if isinstance(weights, Scope) else Scope(weights)
        self.config = config
        self.log_scale = scope.param("log_scale", (), constant(math.log(10)))
        self.bias = scope.param("bias", (), constant(-10))
        self.image: Any = build_tower(scope / "image", config.image, compute, config.width)
        self.text: Any = build_tower(scope / "text", config.text, compute, config.width)

    def encode_image(self, inputs: Any, *, keys: Keys = None) -> jax.Array:
        """Embed [N, size, size, 3] pixels (uint8, or floats in [−1, 1]), or `Patches`."""
        return self.image(inputs, keys)

    def patch_features(self, inputs: Any, *, keys: Keys = None) -> jax.Array:
        """[N, patches, tower width]. `image.features` gives the embeddings with them."""
        return self.image.features(inputs, keys).patches

    def encode_text(self, tokens: jax.Array, *, keys: Keys = None) -> jax.Array:
        """Embed [N, length] token ids, padded to the full length."""
        return self.text(tokens, keys)


@functools.cache
def declarations(config: ModelConfig) -> Scope:
    """Every weight that the model's layers declare."""
    SigLIP(config, weights=(scope := Scope(declared={})))
    return scope
