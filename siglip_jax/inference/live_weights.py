"""The weights of a module that its user may train in place."""

import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from siglip_jax.errors import UserError
from siglip_jax.models.config import Compute
from siglip_jax.models.siglip import SigLIP
from siglip_jax.models.weights import build


class LiveWeights:
    """An array that still has its value counts as the one given, which it may have been rounded
    from. So the digest of an untouched module does not depend on its dtype."""

    def __init__(self, module: SigLIP, given: Mapping[str, np.ndarray], compute: Compute):
        self._module, self._given, self._compute = module, given, compute
        self._config = module.config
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
        weights, misfits = self._current(copy=False)
        for name in sorted(weights):
            digest.update(_bytes(weights[name]).data)
        for path, array in misfits.items():
            digest.update(path.encode() + _bytes(array).tobytes())
        seen = [weakref.ref(array) for array in arrays.values()]
        self._last = key, seen, digest.hexdigest()
        return self._last[2]

    def stored(self) -> dict[str, np.ndarray]:
        """Float32 copies, by the stored names and with the layers stacked."""
        weights, misfits = self._current(copy=True)
        if misfits:
            raise UserError(
                f"model.module{min(misfits).removesuffix('.value')} has been added, removed or "
                "reshaped, so this is no longer the model that model.spec describes; train it as "
                "a module of your own, with fit(model.module, ...)"
            )
        return dict(weights)

    def _current(self, copy: bool) -> tuple[Mapping[str, np.ndarray], dict[str, Any]]:
        """The weights as they are now, and by path any array that has no place among them."""
        arrays, changed = _arrays(self._module), {}
        misfits = dict(arrays)
        for path, given in self._views(self._given).items():
            if path not in arrays:
                misfits[path] = np.empty(0)
            elif arrays[path].shape == given.shape:
                now = np.asarray(misfits.pop(path))
                if not np.array_equal(_bytes(now), _bytes(given.astype(now.dtype, copy=False))):
                    changed[path] = now
        if not (changed or copy):
            return self._given, misfits
        weights = {name: np.array(w, np.float32, order="C") for name, w in self._given.items()}
        views = self._views(weights)
        for path, now in changed.items():
            views[path][...] = now
        return weights, misfits

    def _views(self, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """For each of the module's arrays, its part of `weights`. Building copies nothing."""
        return _arrays(build(self._config, dict(weights), self._compute))


def _arrays(module: SigLIP) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path): leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(module)
    }


def _bytes(array: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):  # of an added dropout layer
        array = jax.random.key_data(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
