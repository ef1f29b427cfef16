"""Running the Flax towers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from siglip_jax.errors import require
from siglip_jax.inference.batching import Batcher, host_mesh, unit_embeddings
from siglip_jax.inference.live_weights import LiveWeights
from siglip_jax.inference.runtime import Items, Prepare, Tower
from siglip_jax.models.config import Compute, ModelConfig
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import build, weight_shapes


class FlaxRuntime:
    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Any],
        dtype: str,
        devices: Sequence[jax.Device] | None,
    ):
        self._batcher = Batcher(config, host_mesh(devices))
        # Unrolled, each layer's weights are arrays of their own, which no call has to slice out.
        self._compute = Compute(dtype=dtype, unroll=True, chip=self._batcher.chip)
        self._config = config
        given = {name: np.asarray(array) for name, array in weights.items()}
        self.module = self._build(given)
        self.weights = LiveWeights(self.module, given, self._compute)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        shapes = {name: like.shape for name, like in weight_shapes(self._config).items()}
        for name in sorted(shapes.keys() | weights.keys()):
            require(name in shapes, f"this model has no weight named {name}")
            require(name in weights, f"{name} is missing; give all of model.weights")
            shape = np.shape(weights[name])
            require(shape == shapes[name], f"{name} has shape {shape}, not {shapes[name]}")
        # Copies, since JAX's CPU back end may use an array where it lies.
        given = {name: np.array(weights[name], np.float32) for name in shapes}
        nnx.update(self.module, nnx.state(self._build(given)))
        self.weights = LiveWeights(self.module, given, self._compute)

    def _build(self, weights: Mapping[str, np.ndarray]) -> SigLIP:
        dtype = jnp.dtype(self._compute.dtype)
        rounded: dict[str, Any] = {
            name: array.astype(dtype, copy=False) if name.endswith("/kernel") else array
            for name, array in weights.items()
        }
        return jax.device_put(build(self._config, rounded, self._compute), self._batcher.everywhere)

    def embed(self, tower: Tower, items: Items, prepare: Prepare) -> np.ndarray:
        run = functools.partial(unit_embeddings, getattr(self.module, tower))
        return self._batcher.embed(run, tower, items, prepare)

    def patch_features(self, items: Items, prepare: Prepare) -> np.ndarray:
        tower = self.module.image
        shape = _patch_features.eval_shape(tower, self._config.image.example()[None]).shape[1:]
        run = functools.partial(_patch_features, tower)
        return self._batcher.embed(run, "image", items, prepare, shape)


@jax.jit
def _patch_features(tower: Any, pixels: jax.Array) -> jax.Array:
    return tower.features(pixels).patches.astype(jnp.float32)
