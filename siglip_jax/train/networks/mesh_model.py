"""Inference with the weights that are being trained, where they lie on the mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from siglip_jax.inference.batching import Batcher, unit_length
from siglip_jax.inference.runtime import Items, Prepare, Tower
from siglip_jax.models.config import Compute
from siglip_jax.models.weights import Weights
from siglip_jax.sharding import row_sharding
from siglip_jax.train.networks.network import Network
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.plan import Plan


class MeshModel:
    """Embeds as `siglip_jax.load`'s model would, in fp32. Every host must make the same calls."""

    def __init__(self, plan: Plan, spec: Any, weights: Weights):
        assert isinstance(plan.mesh, Mesh)
        self.spec = spec
        self._plan, self._weights = plan, weights
        network, config = plan.network, plan.config
        if isinstance(network, Towers):
            self._batcher = Batcher(network.config, plan.mesh)
        else:  # What a device can train on, it can embed.
            rows = config.batch_size // plan.mesh.size // plan.micro_batches(config.batch_size)
            self._batcher = Batcher(network, plan.mesh, 2 ** (rows.bit_length() - 1))

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return self._embed("image", pixels, np.asarray)

    def embed_texts(self, texts: Sequence[str], *, prompts: bool = False) -> np.ndarray:
        return self._embed("text", texts, functools.partial(self.spec.tokenizer, prompts=prompts))

    def embed_arrays(self, tower: Tower, inputs: Any) -> np.ndarray:
        """Of a pytree that is the tower's input as it is."""
        rows = np.arange(len(jax.tree.leaves(inputs)[0]))
        return self._embed(tower, rows, lambda some: jax.tree.map(lambda x: x[some], inputs))

    def _embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        run = functools.partial(run_tower, *static_arguments(self._plan), tower, self._weights)
        return self._batcher.embed(run, tower, items, prepare)


def static_arguments(plan: Plan) -> tuple[Network, Compute]:
    return plan.network, Compute(chip=plan.chip, mesh=plan.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def run_tower(
    network: Network, compute: Compute, tower: Tower, weights: Weights, inputs: Any
) -> jax.Array:
    assert compute.mesh is not None
    embeddings, _ = network.encode(network.build(weights, compute), tower, inputs, None)
    return jax.lax.with_sharding_constraint(unit_length(embeddings), row_sharding(compute.mesh))
