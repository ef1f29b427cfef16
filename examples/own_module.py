"""Train a module of your own on arrays in memory. Usage: own_module.py RUN_FOLDER"""

import sys

import numpy as np
import optax
from flax import nnx

import siglip_jax


class TwoTowers(nnx.Module):
    def __init__(self, rngs):
        self.image = nnx.Linear(24, 16, rngs=rngs)
        self.words = nnx.Embed(20, 16, rngs=rngs)

    def encode_image(self, features):
        return self.image(features)

    def encode_text(self, tokens):
        return self.words(tokens).mean(axis=1)


# Each "picture" is a noisy sum of vectors, one for each of the three words in its caption.
rng = np.random.default_rng(0)
tokens = np.sort(rng.permuted(np.tile(np.arange(20), (1200, 1)), axis=1)[:, :3])
features = rng.normal(size=(20, 24))[tokens].sum(axis=1) + rng.normal(0, 0.1, (1200, 24))
pairs = [{"image": x, "text": y} for x, y in zip(features, tokens, strict=True)]

model = TwoTowers(nnx.Rngs(0))
data = {"source": pairs[:1000], "eval_source": pairs[1000:]}
result = siglip_jax.fit(
    model, data, sys.argv[1], steps=200, batch_size=64, optimizer=optax.adamw(3e-2)
)
print(f"R@1 on unseen pairs: {result.scores['image_to_text_r1']:.2f}")
