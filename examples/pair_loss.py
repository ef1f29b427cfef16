"""Train with a new loss of single pairs. Usage: pair_loss.py RUN_FOLDER

`siglip ablate examples/pair_loss.yaml --workdir DIR` compares it with the sigmoid loss.
"""

import sys

import jax.numpy as jnp

import siglip_jax
from siglip_jax.losses import pair_loss


@pair_loss
def squared_hinge(logits, match):
    """Zero once a match's logit is above 1, or another pair's is below −1."""
    return jnp.maximum(0, 1 - jnp.where(match, logits, -logits)) ** 2


if __name__ == "__main__":
    settings = {"steps": 100, "batch_size": 64, "optimizer": {"learning_rate": 5e-3}}
    result = siglip_jax.fit(
        {"preset": "tiny"}, "scenes", sys.argv[1], objective=squared_hinge, **settings
    )
    print(f"R@5 on unseen captions: {result.scores['image_to_text_r5']:.2f}")
