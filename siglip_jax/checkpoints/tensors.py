"""The tensors in safetensors and .npz files. Shapes are known at once, values read on demand."""

import functools
import json
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from siglip_jax.checkpoints.files import parsing, read_json
from siglip_jax.checkpoints.location import Location, required
from siglip_jax.errors import UserError
from siglip_jax.storage import Path
from siglip_jax.storage.reading import mapped

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
LONGEST_HEADER = 100_000_000  # bytes, as the format has it


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = dict[str, Tensor]


def find_safetensors(
    location: Location, stem: str, wanted: Callable[[str], object] = bool
) -> Tensors:
    """The `wanted` tensors of `stem`.safetensors, or of the shards in its index."""
    path = location.find(f"{stem}.safetensors", f"{stem}.safetensors.index.json")
    if path is None:
        raise UserError(
            f"{location} has no {stem}.safetensors; pickled weights (.bin, .pt) can run code and "
            f"are never opened. If you trust yours, convert them in PyTorch: "
            f'safetensors.torch.save_file(torch.load(FILE), "{stem}.safetensors")'
        )
    if path.suffix == ".safetensors":
        return open_safetensors(path, wanted)
    with parsing(path):
        shard_of = read_json(path)["weight_map"]
        shards = sorted({shard for name, shard in shard_of.items() if wanted(name)})
    tensors: Tensors = {}
    for name in shards:
        tensors |= open_safetensors(required(location, name), wanted)
    return tensors


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's table of contents, and where its data starts."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(size, LONGEST_HEADER))), 8 + size


def open_safetensors(path: Path, wanted: Callable[[str], object] = bool) -> Tensors:
    """Views of the mapped file. The library's NumPy reader would copy each tensor once more."""
    with parsing(path):
        raw, (header, data_start) = mapped(path), read_header(path)
        tensors = {}
        for name, entry in header.items():
            # Counters that transformers stores among the weights.
            is_counter = name.endswith((".position_ids", ".num_batches_tracked"))
            if name == "__metadata__" or is_counter or not wanted(name):
                continue
            if entry["dtype"] not in FLOATS:
                raise UserError(f"{path}: {name} is {entry['dtype']}; use unquantised weights")
            start, end = entry["data_offsets"]
            values = raw[data_start:][start:end].view(FLOATS[entry["dtype"]])
            values = values.reshape(entry["shape"])
            tensors[name] = Tensor(values.shape, functools.partial(np.asarray, values))
        return tensors


def open_npz(path: Path) -> Tensors:
    tensors = {}
    with parsing(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            with archive.open(member) as stream:
                np.lib.format.read_magic(stream)
                shape, _, _ = np.lib.format.read_array_header_1_0(stream)
            name = member.removesuffix(".npy")
            tensors[name] = Tensor(shape, functools.partial(_read_npz_member, path, name))
    return tensors


def _read_npz_member(path: Path, name: str) -> np.ndarray:
    with parsing(path), path.open("rb") as file:
        values = np.load(file, allow_pickle=False)[name]
    return values.view(jnp.bfloat16) if values.dtype == "V2" else values  # NumPy saves it untyped
