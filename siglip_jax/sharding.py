"""Where arrays live: the device mesh, and exchanges between hosts."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from siglip_jax.errors import Outage, UserError, is_mistake

# Gathering a smaller array costs more in latency than sharding it saves in memory.
MIN_SHARDED_SIZE = 2**12

T = TypeVar("T")


def training_mesh(fsdp: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """`devices`, or all of all hosts, as data × fsdp, with `fsdp` of them sharing each weight."""
    count = len(devices or jax.devices())
    if fsdp < 1 or count % fsdp:
        raise UserError(f"fsdp is {fsdp}, which does not divide the {count} devices")
    shape = count // fsdp, fsdp
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, ("data", "fsdp"))


def row_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """A batch, its rows spread over every device."""
    return NamedSharding(mesh, P(mesh.axis_names))


def whole_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """A copy on every device."""
    return NamedSharding(mesh, P())


def weight_sharding(mesh: Mesh | AbstractMesh, shape: tuple[int, ...]) -> NamedSharding:
    """A weight or an optimiser moment, split over `fsdp` along its longest divisible axis."""
    parts = mesh.shape["fsdp"]
    divisible = [axis for axis, length in enumerate(shape) if length % parts == 0]
    if parts == 1 or not divisible or np.prod(shape) < MIN_SHARDED_SIZE:
        return whole_sharding(mesh)
    longest = max(divisible, key=lambda axis: shape[axis])
    return NamedSharding(mesh, P(*[None] * longest, "fsdp"))


def table_sharding(mesh: Mesh | AbstractMesh, shape: tuple[int, ...]) -> NamedSharding:
    """A token table, split by columns, so that each device has a part of every token's row."""
    parts = mesh.shape["fsdp"]
    if parts == 1 or shape[1] % parts or np.prod(shape) < MIN_SHARDED_SIZE:
        return whole_sharding(mesh)
    return NamedSharding(mesh, P(None, "fsdp"))


def own_rows(array: jax.Array) -> np.ndarray:
    """The rows that this host holds, in order."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate([shard.data for shard in shards])


def on_host(tree: T) -> T:
    """Whole NumPy arrays. Every host must call it for arrays that span the hosts."""

    def whole(array: Any) -> np.ndarray:
        if getattr(array, "is_fully_addressable", True):
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def gather_arrays(rows: np.ndarray) -> list[np.ndarray]:
    """Every host's `rows`, in host order. Their number may differ between hosts, and be zero."""
    if jax.process_count() == 1:
        return [rows]
    # Sent as bytes, since JAX would cut 64-bit values to 32.
    payload = np.frombuffer(rows.tobytes(), np.uint8)
    sizes = multihost_utils.process_allgather(np.array([payload.size], np.uint32)).ravel()
    padded = np.pad(payload, (0, max(1, int(sizes.max())) - payload.size))
    payloads = multihost_utils.process_allgather(padded)
    return [
        np.frombuffer(sent[:size].tobytes(), rows.dtype).reshape(-1, *rows.shape[1:])
        for sent, size in zip(payloads, sizes, strict=True)
    ]


def gather_json(value: Any) -> list[Any]:
    """Every host's JSON-serialisable `value`, in host order."""
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(sent.tobytes()) for sent in gather_arrays(encoded)]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises on every host if the block, which must hold no collective, failed on any.

    The others would otherwise wait in their next collective for a host that never comes.
    """
    try:
        yield
    except Exception as error:
        gather_json([str(error) or type(error).__name__, is_mistake(error)])
        raise
    for host, failure in enumerate(gather_json(None)):
        if failure is not None:
            message, mistaken = failure
            raise (UserError if mistaken else Outage)(f"host {host}: {message}")


def in_step(items: Iterator[T]) -> Iterator[T | None]:
    """This host's `items`, and then None for as long as another host has some left.

    If reading one fails on any host, it raises on all.
    """
    while True:
        with failing_together():
            item = next(items, None)
        if all(gather_json(item is None)):
            return
        yield item
