"""The weights of a module that its user may train in place."""

import hashlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from siglip_jax.errors import UserError
from siglip_jax.models.config import Compute
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import build


class _Place(NamedTuple):
    """Where one of the module's arrays came from."""

    name: str
    layer: int | None


class LiveWeights:
    """An array that still has its value counts as the one given, which it may have been rounded
    from. So the digest of an untouched module does not depend on its dtype."""

    def __init__(self, module: SigLIP, given: Mapping[str, np.ndarray], compute: Compute):
        self._module, self._given, self._compute = module, given, compute
        self._config = module.config
        self._dtypes = {path: array.dtype for path, array in _arrays(module).items()}
        self._last: tuple[Any, list[weakref.ref], str] | None = None

    def digest(self, preamble: str) -> str:
        """The SHA-256 of `preamble` and then of all weights, in the order of their names."""
        arrays = _arrays(self._module)
        key = hash(preamble), list(arrays)
        if self._last and self._last[0] == key:
            pairs = zip(self._last[1], arrays.values(), strict=True)
            # JAX's arrays cannot change, so the same ones need no second reading.
            if all(seen() is now and isinstance(now, jax.Array) for seen, now in pairs):
                return self._last[2]
        digest = hashlib.sha256(preamble.encode())
        for array in self._in_order(dict(arrays)):
            digest.update(_bytes(array).data)
        seen = [weakref.ref(array) for array in arrays.values()]
        self._last = key, seen, digest.hexdigest()
        return self._last[2]

    def stored(self) -> dict[str, np.ndarray]:
        """Float32 copies, by the stored names and with the layers stacked."""
        arrays = _arrays(self._module)
        weights = {name: np.empty(given.shape, np.float32) for name, given in self._given.items()}
        for (name, layer), array in self._current(arrays):
            target = weights[name][... if layer is None else layer]
            if array is None or array.shape != target.shape:
                raise _altered(f"its {name} has been removed or reshaped")
            target[...] = array
        if arrays:
            raise _altered(f"{min(arrays).removesuffix('.value')} has been added to it")
        return weights

    def _in_order(self, arrays: dict[str, Any]) -> Iterator[Any]:
        yield from (array for _, array in self._current(arrays) if array is not None)
        for path, array in arrays.items():  # which the user has added
            yield np.frombuffer(path.encode(), np.uint8)
            yield array

    def _current(self, arrays: dict[str, Any]) -> Iterator[tuple[_Place, np.ndarray | None]]:
        """Each stored weight as it is now, or None if it has gone. Takes it out of `arrays`."""
        for place, path in self._paths():
            given = self._given[place.name][... if place.layer is None else place.layer]
            if path is None:  # a weight that the module has no use for
                yield place, given
            elif path not in arrays:
                yield place, None
            else:
                now = np.asarray(arrays.pop(path))
                loaded = given.astype(self._dtypes[path], copy=False)
                is_same = now.shape == given.shape and np.array_equal(_bytes(now), _bytes(loaded))
                yield place, given if is_same else now

    def _paths(self) -> list[tuple[_Place, str | None]]:
        """Found by building the module around numbers, each of which stands for one place."""
        places: list[_Place] = []
        numbers: dict[str, Any] = {}
        for name in sorted(self._given):
            is_split = self._compute.unroll and "/layers/" in name
            layers = range(len(self._given[name])) if is_split else [None]
            own = len(places) + np.arange(len(layers))
            numbers[name] = own if is_split else own[0]
            places += [_Place(name, layer) for layer in layers]
        numbered = _arrays(build(self._config, numbers, self._compute))
        paths = {int(number): path for path, number in numbered.items()}
        return [(place, paths.get(number)) for number, place in enumerate(places)]


def _altered(how: str) -> UserError:
    return UserError(
        f"model.module no longer has the layers that model.spec describes: {how}. Train it as a "
        "module of your own, with fit(model.module, ...), and keep its weights with nnx.state"
    )


def _arrays(module: SigLIP) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path): leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(module)
    }


def _bytes(array: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):  # of an added dropout layer
        array = jax.random.key_data(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
