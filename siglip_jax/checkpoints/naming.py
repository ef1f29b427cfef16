"""Translating weights to and from another library's tensors, by a table of names."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from siglip_jax.checkpoints.tensors import Tensors
from siglip_jax.errors import UserError
from siglip_jax.models.config import ModelConfig
from siglip_jax.models.weights import weight_shapes

TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
ALIGNMENT = 64  # bytes; JAX's CPU back end uses such arrays where they are, without a copy


@dataclass(frozen=True)
class Naming:
    """Another library's names for our weights.

    Attributes:
        names: Its name for each weight or, for a linear layer or norm, the start of its tensors'
            names. With "{layer}" in it, layers are stored apart. Weights that share a name are
            joined along their outputs, as query, key and value often are.
        torch: Whether kernels are [out, in], and kernels and scales are called "weight".
    """

    names: Mapping[str, str]
    torch: bool

    def places(self, shapes: Mapping[str, Any]) -> dict[str, list[tuple[str, Any]]]:
        """For each of its tensors, the weights in it and the index of their part."""
        places: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for name, weight in shapes.items():
            theirs = self._translate(name)
            for layer in range(weight.shape[0]) if "{layer}" in theirs else [...]:
                places[theirs.format(layer=layer)].append((name, layer))
        return places

    def _translate(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        module, leaf = name.rsplit("/", 1)
        return self.names[module] + (TORCH_LEAVES[leaf] if self.torch else leaf)


def nest(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """`names`, inside a module that we call `ours` and the other library `theirs`."""
    return {f"{ours}/{name}": theirs + stored for name, stored in names.items()}


def import_model(
    tensors: Tensors, naming: Naming, config: ModelConfig, source: object
) -> dict[str, np.ndarray]:
    """Both towers."""
    shapes, width = weight_shapes(config), config.width
    if (config.text.vocab_size, config.text.width) != (250_000, width):
        return import_weights(tensors, naming, shapes, source)
    # The multilingual So400m was released without a text head, as if that were the identity.
    head = {"kernel": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
    identity = {f"text/head/{name}": array for name, array in head.items()}
    return identity | import_weights(tensors, naming, shapes, source, optional="text/head/")


def import_weights(
    tensors: Tensors, naming: Naming, shapes: Mapping[str, Any], source: object, optional: str = ""
) -> dict[str, np.ndarray]:
    """Float32 weights from `tensors`. None may be left over, or missing but all of `optional`."""
    part = {name: like for name, like in shapes.items() if optional and name.startswith(optional)}
    if not naming.places(part).keys() & tensors.keys():
        shapes = {name: like for name, like in shapes.items() if name not in part}
    weights = {name: _aligned_zeros(like.shape) for name, like in shapes.items()}
    places = naming.places(shapes)
    if missing := places.keys() - tensors.keys():
        raise UserError(f"{source} is not a whole model: it lacks {_some(missing)}")
    if unknown := tensors.keys() - places.keys():
        raise UserError(f"{source} has tensors that its model has no place for: {_some(unknown)}")

    def fill(name: str) -> None:
        targets = [weights[ours][index] for ours, index in places[name]]
        values = tensors[name].read()
        if naming.torch and places[name][0][0].endswith("/kernel"):
            values = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
        *rows, columns = targets[0].shape or (1,)
        shape = (*rows, columns * len(targets))
        if values.size != math.prod(shape) or (values.ndim == len(shape) and values.shape != shape):
            raise UserError(
                f"{source}: {name} has shape {list(tensors[name].shape)}, which does not fit "
                "the model's configuration"
            )
        parts = np.split(values.reshape(shape), len(targets), axis=-1)
        for target, part in zip(targets, parts, strict=True):
            _copy(target, part.reshape(target.shape))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, places))
    return weights


def export_weights(
    weights: Mapping[str, Any], naming: Naming, config: ModelConfig
) -> dict[str, np.ndarray]:
    """The inverse of `import_weights`, in PyTorch's shapes."""
    tensors = {}
    for name, parts in naming.places(weight_shapes(config)).items():
        arrays = [np.atleast_1d(np.asarray(weights[ours])[index]) for ours, index in parts]
        values, ours = np.concatenate(arrays, axis=-1), parts[0][0]
        if ours == "image/patches/kernel":
            patch = math.isqrt(len(values) // 3)
            values = values.reshape(patch, patch, 3, -1).transpose(3, 2, 0, 1)
        elif ours == "image/pool/probe":
            values = values[None]
        elif ours.endswith("/kernel"):
            values = values.T
        tensors[name] = np.ascontiguousarray(values)
    return tensors


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    size = 4 * math.prod(shape)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(np.float32).reshape(shape)


def _copy(target: np.ndarray, source: np.ndarray, strip: int = 128) -> None:
    if source.flags.c_contiguous:
        target[...] = source
        return
    for start in range(0, source.shape[-1], strip):  # a transposed strip stays in the cache
        target[..., start : start + strip] = source[..., start : start + strip]


def _some(names: Iterable[str], shown: int = 3) -> str:
    names = sorted(names)
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
