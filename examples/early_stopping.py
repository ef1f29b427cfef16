"""Stop training once the model is good enough. Usage: early_stopping.py RUN_FOLDER"""

import sys

import siglip_jax


def good_enough(step, metrics):
    """`fit` calls this after every step. The scores are there only at steps that were evaluated."""
    return metrics.get("eval/image_to_text_r5", 0) >= 0.5


result = siglip_jax.fit(
    {"preset": "tiny"},  # a new model, described as in a config
    "scenes",  # built-in pictures of shapes, with a test split
    sys.argv[1],
    steps=1000,
    batch_size=64,
    optimizer={"learning_rate": 5e-3, "warmup": 0.01},
    eval_every=20,
    hooks=[good_enough],
)
print(f"Stopped at step {result.step} with R@5 {result.scores['image_to_text_r5']:.2f}")
