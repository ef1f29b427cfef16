"""Running a tower on any number of inputs, with few compiled shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from siglip_jax.models.config import ResNetConfig

# A batch's widest activation, in elements per device. A CPU is fastest while that fits its
# caches: for B/16 this is 8 images or 32 texts.
CPU_ACTIVATIONS = 2**23
ACCELERATOR_ACTIVATIONS = 2**27
MAX_ROWS_PER_DEVICE = 256


@jax.jit
def _unit_embeddings(tower: Any, inputs: jax.Array) -> jax.Array:
    embeddings = tower(inputs).astype(jnp.float32)
    norms = jnp.linalg.norm(embeddings, axis=-1, keepdims=True)
    return embeddings / jnp.where(norms == 0, 1, norms)


def embed_in_batches(
    tower: Any,
    items: Sequence[Any] | np.ndarray,
    prepare: Callable[[Any], np.ndarray],
    rows: NamedSharding,
    width: int,
) -> np.ndarray:
    """Unit embeddings [len(items), width]; `prepare` turns a slice of `items` into input.

    Batches are padded to a power of two per device, so odd sizes share their compilations.
    """
    batch_size = _batch_size(tower, rows)
    embeddings = np.empty((len(items), width), np.float32)
    running: list[tuple[np.ndarray, jax.Array]] = []

    def collect() -> None:
        destination, result = running.pop(0)
        destination[:] = np.asarray(result)[: len(destination)]

    for start in range(0, len(items), batch_size):
        batch = slice(start, start + batch_size)
        inputs = jax.device_put(_pad(prepare(items[batch]), rows.num_devices), rows)
        running.append((embeddings[batch], _unit_embeddings(tower, inputs)))
        if len(running) > 1:  # one batch stays on the device while the next is prepared
            collect()
    if running:
        collect()
    return embeddings


def _batch_size(tower: Any, rows: NamedSharding) -> int:
    on_cpu = jax.default_backend() == "cpu"
    budget = CPU_ACTIVATIONS if on_cpu else ACCELERATOR_ACTIVATIONS
    config = tower.config
    is_resnet = isinstance(config, ResNetConfig)
    widest = (config.size // 2) ** 2 * config.stem if is_resnet else config.length * config.mlp_dim
    fitting = max(1, budget // widest)
    return rows.num_devices * min(2 ** (fitting.bit_length() - 1), MAX_ROWS_PER_DEVICE)


def _pad(batch: np.ndarray, devices: int) -> np.ndarray:
    per_device = -(-len(batch) // devices)
    missing = devices * 2 ** (per_device - 1).bit_length() - len(batch)
    return np.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1))
