"""Inference with the weights that are being trained, where they lie on the mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.inference.batching import Batcher, rows_per_device, unit_embeddings
from siglip_jax.inference.runtime import Items, Prepare, Tower, example_input
from siglip_jax.models.config import Compute, ModelConfig
from siglip_jax.models.weights import Weights, build
from siglip_jax.sharding import row_sharding
from siglip_jax.train.plan import Plan


class MeshModel:
    """Embeds as `siglip_jax.load`'s model would, in fp32. Every host must make the same calls."""

    def __init__(self, plan: Plan, spec: ModelSpec, weights: Weights):
        assert isinstance(plan.mesh, Mesh)
        self.spec = spec
        self._plan, self._weights = plan, weights
        self._batcher = Batcher(plan.model, plan.mesh)

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return self._embed("image", pixels, np.asarray)

    def embed_texts(self, texts: Sequence[str], *, prompts: bool = False) -> np.ndarray:
        return self._embed("text", texts, functools.partial(self.spec.tokenizer, prompts=prompts))

    def _embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        run = functools.partial(_run, *_settings(self._plan), tower, self._weights)
        return self._batcher.embed(run, tower, items, prepare)


def largest_batch(plan: Plan, tower: Tower) -> jax.ShapeDtypeStruct:
    row = example_input(plan.model, tower)
    rows = plan.mesh.size * rows_per_device(plan.model, tower, plan.chip)
    return jax.ShapeDtypeStruct((rows, *row.shape), row.dtype, sharding=row_sharding(plan.mesh))


def trace_tower(plan: Plan, tower: Tower, weights: dict[str, Any]) -> jax.stages.Traced:
    """The program that a `MeshModel` runs on its largest batch."""
    return _run.trace(*_settings(plan), tower, weights, largest_batch(plan, tower))


def _settings(plan: Plan) -> tuple[ModelConfig, Compute]:
    return plan.model, Compute(chip=plan.chip, mesh=plan.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    config: ModelConfig, compute: Compute, tower: Tower, weights: Weights, inputs: jax.Array
) -> jax.Array:
    assert compute.mesh is not None
    embeddings = unit_embeddings(getattr(build(config, weights, compute), tower), inputs)
    return jax.lax.with_sharding_constraint(embeddings, row_sharding(compute.mesh))
