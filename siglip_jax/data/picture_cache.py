"""A small source's resized pictures, each decoded once, in memory that all workers share."""

import functools

import numpy as np

from siglip_jax.data.batches import Loaded
from siglip_jax.workers.files import SharedFile

MAX_BYTES = 512 << 20
ID_BYTES = 8


class PictureCache:
    """By a record's index. With a `side` of 0, it holds only the pictures' ids."""

    def __init__(self, records: int, side: int, file: SharedFile | None = None):
        self._records, self._side = records, side
        self._file = file or SharedFile.in_memory(_bytes_for(records, side))

    def __reduce__(self) -> tuple[type, tuple[int, int, SharedFile]]:
        return PictureCache, (self._records, self._side, self._file)

    def get(self, index: int) -> Loaded | None:
        image_id = self._ids.item(index)
        return Loaded(image_id, self._pixels[index]) if image_id else None

    def put(self, index: int, loaded: Loaded) -> None:
        """The id comes last, since it tells other workers that the pixels are there."""
        if loaded.pixels is not None:
            offset = ID_BYTES * self._records + index * loaded.pixels.nbytes
            self._file.write(offset, loaded.pixels)
        self._ids[index] = loaded.image_id

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        return self._file.array((self._records,), np.uint64)

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        shape = self._records, self._side, self._side, 3
        return self._file.array(shape, np.uint8, ID_BYTES * self._records)


def picture_caches(sizes: dict[int, int], side: int) -> dict[int, PictureCache]:
    """One for each part of a mixture, given their `sizes`, if they all fit."""
    fits = _bytes_for(sum(sizes.values()), side) <= MAX_BYTES
    return {part: PictureCache(size, side) for part, size in sizes.items() if fits}


def _bytes_for(records: int, side: int) -> int:
    return records * (ID_BYTES + 3 * side**2)
