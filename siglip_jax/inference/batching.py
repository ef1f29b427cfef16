"""Running a JAX tower on any number of inputs, with few compiled shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from siglip_jax.inference.runtime import Items, Prepare, Tower, rows_that_fit
from siglip_jax.models.config import ModelConfig

# A batch's widest activation, in elements per device. A CPU is fastest while that fits its
# caches: for B/16 this is 8 images or 32 texts.
CPU_ACTIVATIONS = 2**23
ACCELERATOR_ACTIVATIONS = 2**27


@jax.jit
def unit_embeddings(tower: Any, inputs: jax.Array) -> jax.Array:
    embeddings = tower(inputs).astype(jnp.float32)
    norms = jnp.linalg.norm(embeddings, axis=-1, keepdims=True)
    return embeddings / jnp.where(norms == 0, 1, norms)


class Batcher:
    """Pads batches to a power of two per device, so that odd sizes share their compilations."""

    def __init__(self, config: ModelConfig, devices: Sequence[jax.Device] | None = None):
        mesh = Mesh(np.array(devices or _default_devices()), ("rows",))
        self.everywhere = NamedSharding(mesh, P())
        self._rows = NamedSharding(mesh, P("rows"))
        self._config = config

    def embed(
        self, run: Callable[[jax.Array], jax.Array], tower: Tower, items: Items, prepare: Prepare
    ) -> np.ndarray:
        devices, on_cpu = self._rows.num_devices, jax.default_backend() == "cpu"
        budget = CPU_ACTIVATIONS if on_cpu else ACCELERATOR_ACTIVATIONS
        batch_size = devices * rows_that_fit(self._config, tower, budget)
        embeddings = np.empty((len(items), self._config.width), np.float32)
        running: list[tuple[np.ndarray, jax.Array]] = []

        def collect() -> None:
            destination, result = running.pop(0)
            destination[:] = np.asarray(result)[: len(destination)]

        for start in range(0, len(items), batch_size):
            batch = slice(start, start + batch_size)
            inputs = jax.device_put(_pad(prepare(items[batch]), devices), self._rows)
            running.append((embeddings[batch], run(inputs)))
            if len(running) > 1:  # one batch stays on the device while the next is prepared
                collect()
        if running:
            collect()
        return embeddings


def _default_devices() -> list[jax.Device]:
    devices = jax.local_devices()
    return devices[:1] if devices[0].platform == "cpu" else devices  # CPU devices share the cores


def _pad(batch: np.ndarray, devices: int) -> np.ndarray:
    per_device = -(-len(batch) // devices)
    missing = devices * 2 ** (per_device - 1).bit_length() - len(batch)
    return np.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1))
