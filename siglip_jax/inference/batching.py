"""Running a JAX tower on any number of inputs, with few compiled shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from siglip_jax.hardware import Chip, chip_of, host_devices, local_chip
from siglip_jax.inference.runtime import Items, Prepare, Tower, rows_that_fit
from siglip_jax.models.config import ModelConfig
from siglip_jax.sharding import gather_json, own_rows, row_sharding, whole_sharding

# A batch's widest activation, in elements per device. A CPU is fastest while that fits its
# caches: for B/16 this is 8 images or 32 texts.
CPU_ACTIVATIONS = 2**23
ACCELERATOR_ACTIVATIONS = 2**27


@jax.jit
def unit_embeddings(tower: Any, inputs: jax.Array) -> jax.Array:
    return unit_length(tower(inputs))


def unit_length(embeddings: jax.Array) -> jax.Array:
    embeddings = embeddings.astype(jnp.float32)
    norms = jnp.linalg.norm(embeddings, axis=-1, keepdims=True)
    return embeddings / jnp.where(norms == 0, 1, norms)


def rows_per_device(config: ModelConfig, tower: Tower, chip: Chip) -> int:
    return rows_that_fit(config, tower, CPU_ACTIVATIONS if chip.is_cpu else ACCELERATOR_ACTIVATIONS)


def host_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    return Mesh(np.array(devices or _default_devices()), ("rows",))


class Batcher:
    """Pads batches to a power of two per device, so that odd sizes share their compilations.

    If `mesh` spans hosts, all must make the same calls, each with its own items or with none.
    """

    def __init__(self, config: Any, mesh: Mesh, rows: int | None = None):
        """`config` is a `ModelConfig` or, given the most `rows` for a device, has a `width`."""
        self.everywhere = whole_sharding(mesh)
        self.chip = chip_of(mesh.local_mesh.devices.flat[0])
        self._rows = row_sharding(mesh)
        self._config, self._most_rows = config, rows

    def embed(
        self,
        run: Callable[[jax.Array], jax.Array],
        tower: Tower,
        items: Items,
        prepare: Prepare,
        shape: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        """What `run` gives for each item: an embedding, or an array of `shape`."""
        devices = len(self._rows.addressable_devices)
        batch_size = devices * (self._most_rows or rows_per_device(self._config, tower, self.chip))
        most = len(items) if self._rows.is_fully_addressable else max(gather_json(len(items)))
        embeddings = np.empty((len(items), *(shape or [self._config.width])), np.float32)
        running: list[tuple[np.ndarray, jax.Array]] = []
        for start in range(0, most, batch_size):
            batch = slice(start, start + batch_size)
            pad = functools.partial(_pad, rows=min(batch_size, most - start), devices=devices)
            padded = jax.tree.map(pad, prepare(items[batch]))
            inputs = jax.make_array_from_process_local_data(self._rows, padded)
            running.append((embeddings[batch], run(inputs)))
            # One batch stays on the device while the next is prepared.
            while len(running) > (1 if batch.stop < most else 0):
                destination, result = running.pop(0)
                destination[:] = own_rows(result)[: len(destination)]
        return embeddings


def _default_devices() -> list[jax.Device]:
    devices = host_devices()
    return devices[:1] if local_chip().is_cpu else devices  # CPU devices share the cores


def _pad(batch: np.ndarray, rows: int, devices: int) -> np.ndarray:
    """With room for at least so many `rows`."""
    per_device = -(-rows // devices)
    missing = devices * 2 ** (per_device - 1).bit_length() - len(batch)
    return np.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1))
