"""Which pictures the records of a source hold."""

import os
from collections.abc import Callable, Iterable, Set

import numpy as np

from siglip_jax.data.batches import load_all
from siglip_jax.data.copies import thumbnail
from siglip_jax.data.formats.files import common_folder, is_picture
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import IN_MEMORY, Record, content_id

NO_NAME = 0  # for an item of a dataset in memory, whose number says nothing of its picture


def name_id(name: str) -> int:
    """A hash of a record's name, which stays the same when its picture is re-saved or converted."""
    if name.startswith(IN_MEMORY):
        return NO_NAME
    stem = os.path.splitext(name)[0] if is_picture(name) else name
    return content_id(stem.encode(errors="replace"))


class Scan:
    """The readable ones of some records, by their indices. Only `looking` decodes them."""

    def __init__(self, records: Iterable[Record], *, looking: bool):
        self.read = 0  # records, readable or not
        self.distinct: set[int] = set()  # pictures, without those that are seen to be damaged
        self.pictures: dict[int, int] = {}  # hashes of the pictures' bytes
        self.names: dict[int, str] = {}
        self.thumbnails: dict[int, np.ndarray] = {}  # by picture
        for record, loaded in load_all(records, _thumbnail_if_sound if looking else None):
            self.read += 1
            if loaded.fault:
                continue
            self.pictures[record.index], self.names[record.index] = loaded.image_id, record.name
            if loaded.pixels is None:
                self.distinct.add(loaded.image_id)
            elif loaded.pixels.size:
                self.distinct.add(loaded.image_id)
                self.thumbnails[loaded.image_id] = loaded.pixels
        self._folder = common_folder(list(self.names.values()))

    def holding(self, pictures: Set[int]) -> tuple[int, ...]:
        return tuple(index for index, picture in self.pictures.items() if picture in pictures)

    def where(self, holds: Callable[[int, int], bool]) -> set[int]:
        """The pictures for whose id, and whose name's id, something holds."""
        return {p for index, p in self.pictures.items() if holds(p, name_id(self.names[index]))}

    def names_of(self, pictures: Set[int]) -> set[int]:
        return {name_id(self.names[index]) for index in self.holding(pictures)} - {NO_NAME}

    def portable_names(self, index: int) -> set[int]:
        """A record's name, and its name within the source, which outlasts a move."""
        name = self.names[index]
        names = name_id(name), name_id(name.removeprefix(self._folder))
        return set() if NO_NAME in names else set(names)


def _thumbnail_if_sound(encoded: bytes) -> np.ndarray:
    try:
        return thumbnail(encoded)
    except BadImage:
        return np.empty(0, np.uint8)
