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

WRITE_BYTES = 1 << 18
RECORD_BYTES = 200  # counted for a name and the like, so that moving a source changes no window


class Limit(NamedTuple):
    records: int
    bytes: int


class WindowReader:
    """It keeps each piece open between windows, since not every shard can be entered midway."""

    def __init__(self, source: ShardedSource):
        self.source = source
        self._open: dict[Piece, tuple[Marked | None, Iterator[Marked]]] = {}

    def __reduce__(self) -> tuple[type, tuple[ShardedSource]]:
        return WindowReader, (self.source,)

    def read(
        self, piece: Piece, limit: Limit, window: SharedFile, start: int, pieces: int
    ) -> tuple[np.ndarray, Piece | None]:
        """Stores records from `start` on until a limit is reached, as one of so many `pieces`.

        Gives each one's offset and length, [n, 2], and what is left of the piece.
        """
        lengths: list[int] = []
        unwritten, written, counted, rest = bytearray(), start, 0, None
        first, later = self._open.pop(piece) if piece in self._open else self._opened(piece, pieces)
        for record, mark in itertools.chain([first] if first else [], later):
            if len(lengths) >= limit.records or counted >= limit.bytes:
                rest = piece._replace(
                    position=self.source.position_of(record.index),
                    marked_position=mark.position,
                    marked_offset=mark.offset,
                )
                self._open[rest] = (record, mark), later
                break
            stored, counted = _stored(record), counted + _bytes_in(record)
            lengths.append(len(stored))
            unwritten += stored
            if len(unwritten) >= WRITE_BYTES:
                written, unwritten = window.write(written, [unwritten]), bytearray()
        window.write(written, [unwritten])
        sizes = np.array(lengths, np.int64)
        return np.stack([start + sizes.cumsum() - sizes, sizes], axis=1), rest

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
    """Only `WindowReader` has written there: the file has no name."""
    return Record(*pickle.loads(window.read(offset, length)))
