"""A small source's resized pictures, each decoded once, in memory that all workers share."""

import functools
from itertools import accumulate

import numpy as np

from siglip_jax.data.batches import Loaded
from siglip_jax.workers.files import SharedFile

MAX_BYTES = 512 << 20
ID_BYTES = 8


class PictureCache:
    """By a part of a mixture and an index in it. With a `side` of 0, it holds only the ids."""

    def __init__(self, sizes: dict[int, int], side: int, file: SharedFile | None = None):
        """It holds the parts whose `sizes` are given, if they all fit, and otherwise none."""
        self._records, self._side = sum(sizes.values()), side
        size = self._records * (ID_BYTES + 3 * side**2)
        self._sizes = sizes if size <= MAX_BYTES else {}
        self._starts = dict(zip(self._sizes, accumulate(sizes.values(), initial=0), strict=False))
        self._file = file or SharedFile.in_memory(size if self._sizes else 0)

    def __reduce__(self) -> tuple[type, tuple[dict[int, int], int, SharedFile]]:
        return PictureCache, (self._sizes, self._side, self._file)

    def get(self, part: int, index: int) -> Loaded | None:
        if part not in self._starts:
            return None
        image_id = self._ids.item(row := self._starts[part] + index)
        return Loaded(image_id, self._pixels[row]) if image_id else None

    def put(self, part: int, index: int, loaded: Loaded) -> None:
        """The id comes last, since it tells other workers that the pixels are there."""
        if part not in self._starts or loaded.fault:
            return
        row = self._starts[part] + index
        if loaded.pixels is not None:
            self._file.write(ID_BYTES * self._records + row * loaded.pixels.nbytes, loaded.pixels)
        self._ids[row] = loaded.image_id

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        return self._file.array((self._records,), np.uint64)

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        shape = self._records, self._side, self._side, 3
        return self._file.array(shape, np.uint8, ID_BYTES * self._records)
