"""A run that is small enough to compile in a moment."""

import json

import numpy as np

from siglip_jax.train.config_file import load_config
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.networks.choice import model_config
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives.objective import Objective
from siglip_jax.train.plan import Plan

TOWER = {"width": 16, "depth": 1, "heads": 2, "mlp_dim": 256}  # large enough for FSDP to split
SETTINGS = {
    "steps": 10,
    "batch_size": 16,
    "log_every": 1,
    "model.image.size": 16,
    "model.text.length": 12,
    "optimizer.kind": "adamw",
    "optimizer.learning_rate": 3e-3,
    "compute.peak_tflops": 1.0,
    **{f"model.{tower}.{key}": size for tower in ("image", "text") for key, size in TOWER.items()},
}
MEASURED = ("pairs_per_second", "mfu", "input_wait", "memory_mib")


def config(changes=None, **top_level):
    return load_config("quickstart", SETTINGS | (changes or {}) | top_level)


def plan(config, mesh, model=None):
    objective = Objective(config.loss.terms(config.objective))
    return Plan(config, Towers(model or model_config(config)), objective, mesh)


def flags(changes):
    return [f"--{key}={value}" for key, value in (SETTINGS | changes).items()]


def rows(folder):
    """metrics.jsonl without what depends on the clock and the compiler."""
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in MEASURED} for line in lines]


def scores(folder):
    return json.loads((folder / "eval.json").read_text())


def random_batch(plan):
    rng, n, side = np.random.default_rng(0), plan.config.batch_size, plan.network.config.image.size
    return Batch(
        images=rng.integers(0, 256, (n, side, side, 3), np.uint8),
        tokens=rng.integers(0, 100, (n, plan.network.config.text.length), np.int32),
        ids=rng.integers(0, 6, (n, 2, 2), np.uint32),
        valid=np.arange(n) != 5,
        index=np.arange(n, dtype=np.int32),
    )


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
