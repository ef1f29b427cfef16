"""Arrays that workers fill, handed on without a copy and used again."""

import math
import weakref
from typing import NamedTuple

import numpy as np

from siglip_jax.workers.files import SharedFile

MOST_IN_USE = 6  # Beyond that, the caller is collecting arrays, and each would keep a file open.


class Slot(NamedTuple):
    file: SharedFile
    view: np.ndarray


class SharedArrays:
    """Of uint8. Fresh shared memory costs a page fault for each 4 kB, so each is mapped once."""

    def __init__(self, shape: tuple[int, ...]):
        self._shape = shape
        self._free: list[Slot] = []
        self._in_use: set[int] = set()

    def reserve(self) -> Slot:
        if self._free:
            return self._free.pop()
        file = SharedFile.in_memory(math.prod(self._shape))
        return Slot(file, file.array(self._shape, np.uint8))

    def hand_over(self, slot: Slot) -> np.ndarray:
        """The slot is reserved again only when the result, and every view of it, is gone."""
        if len(self._in_use) >= MOST_IN_USE:
            array = slot.view.copy()
            self._free.append(slot)
            return array
        array = np.ndarray(self._shape, np.uint8, slot.view.base)
        self._in_use.add(slot.file.descriptor)
        weakref.finalize(array, self._release, slot)
        return array

    def _release(self, slot: Slot) -> None:
        self._in_use.remove(slot.file.descriptor)
        self._free.append(slot)
