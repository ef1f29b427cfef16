"""Read the next records of a shard into shared memory, where any worker can decode them."""

import itertools
import pickle
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from siglip_jax.data.order.pieces import Piece
from siglip_jax.data.records import Mark, Record, ShardedSource
from siglip_jax.storage.blocks import one_of
from siglip_jax.workers.files import SharedFile

Marked = tuple[Record, Mark]

RECORD_BYTES = 200  # counted for a name and the like, so that moving a source changes no window


class Limit(NamedTuple):
    records: int
    bytes: int


class Room(NamedTuple):
    """For one piece's records in a window. Those that do not fit go on from `overflow`."""

    file: SharedFile
    start: int
    end: int
    overflow: int


class PieceReader:
    """It keeps each piece open between windows, since not every shard can be entered midway."""

    def __init__(self, source: ShardedSource):
        self.source = source
        self._open: dict[Piece, tuple[Marked | None, Iterator[Marked]]] = {}

    def __reduce__(self) -> tuple[type, tuple[ShardedSource]]:
        return PieceReader, (self.source,)

    def read(
        self, piece: Piece, limit: Limit, room: Room, pieces: int
    ) -> tuple[np.ndarray, Piece | None]:
        """Stores records until a limit is reached, as one of so many `pieces`.

        Gives each one's offset and length, [n, 2], and what is left of the piece.
        """
        spans: list[tuple[int, int]] = []
        offset, counted, rest = room.start, 0, None
        first, later = self._open.pop(piece) if piece in self._open else self._opened(piece, pieces)
        for record, mark in itertools.chain([first] if first else [], later):
            if len(spans) >= limit.records or counted >= limit.bytes:
                rest = piece.from_record(self.source.position_of(record.index), mark)
                self._open[rest] = (record, mark), later
                break
            stored, counted = _stored(record), counted + _bytes_in(record)
            if offset <= room.end < offset + len(stored):
                offset = room.overflow
            spans.append((offset, len(stored)))
            offset = room.file.write(offset, stored)
        return np.array(spans, np.int64).reshape(-1, 2), rest

    def _opened(self, piece: Piece, pieces: int) -> tuple[Marked | None, Iterator[Marked]]:
        marked = self.source.read_from(piece.shard, piece.mark)
        held = (pair for pair in marked if piece.holds(self.source.position_of(pair[0].index)))
        with one_of(pieces):
            return next(held, None), held


def _bytes_in(record: Record) -> int:
    picture = len(record.image) if isinstance(record.image, bytes) else 0
    return RECORD_BYTES + picture + sum(map(len, record.texts))


def _stored(r: Record) -> bytes:
    return pickle.dumps((r.name, r.index, r.image, r.texts, r.label, r.why_no_text))


def stored_record(window: SharedFile, offset: int, length: int) -> Record:
    """Only a `PieceReader` can have written there, since the file has no name."""
    return Record(*pickle.loads(window.read(offset, length)))
