"""Read the next records of a shard into shared memory, where any worker can decode them."""

import itertools
import pickle
from collections.abc import Iterator
from typing import NamedTuple

from siglip_jax.data.order.partition import Piece
from siglip_jax.data.records import Mark, Record, ShardedSource
from siglip_jax.storage.blocks import one_of
from siglip_jax.workers.files import SharedFile

Marked = tuple[Record, Mark]

RECORD_BYTES = 200  # counted for a name and the like, so that moving a source changes no window


class Limit(NamedTuple):
    records: int
    bytes: int


class Region(NamedTuple):
    """For one piece's records in a window."""

    file: SharedFile
    start: int
    end: int


class Read(NamedTuple):
    lengths: list[int]  # of the records as they are stored, one after another
    overflow: bytearray  # the last of them, which did not fit their region
    rest: Piece | None


class PieceReader:
    """It keeps each piece open between windows, since not every shard can be entered midway."""

    def __init__(self, source: ShardedSource):
        self.source = source
        self._open: dict[Piece, tuple[list[Marked], Iterator[Marked]]] = {}

    def __reduce__(self) -> tuple[type, tuple[ShardedSource]]:
        return PieceReader, (self.source,)

    def read(self, piece: Piece, limit: Limit, region: Region, pieces: int) -> Read:
        """Stores one record, and as many more as the limit allows, as one of so many `pieces`."""
        lengths: list[int] = []
        offset, counted, overflow = region.start, 0, bytearray()
        first, later = self._open.pop(piece) if piece in self._open else self._opened(piece, pieces)
        for record, mark in itertools.chain(first, later):
            counted += _bytes_in(record)
            if lengths and (len(lengths) >= limit.records or counted > limit.bytes):
                rest = piece.from_record(self.source.position_of(record.index), mark)
                self._open[rest] = [(record, mark)], later
                return Read(lengths, overflow, rest)
            lengths.append(len(stored := _stored(record)))
            if overflow or offset + len(stored) > region.end:
                overflow += stored
            else:
                offset = region.file.write(offset, stored)
        return Read(lengths, overflow, None)

    def _opened(self, piece: Piece, pieces: int) -> tuple[list[Marked], Iterator[Marked]]:
        marked = self.source.read_from(piece.shard, piece.mark)
        held = (pair for pair in marked if piece.holds(self.source.position_of(pair[0].index)))
        with one_of(pieces):
            return list(itertools.islice(held, 1)), held


def _bytes_in(record: Record) -> int:
    """Without its hard negatives, so that reading those changes no window."""
    picture = len(record.image) if isinstance(record.image, bytes) else 0
    return RECORD_BYTES + picture + sum(map(len, record.texts))


def _stored(r: Record) -> bytes:
    return pickle.dumps((r.name, r.index, r.image, r.texts, r.label, r.why_no_text, r.negatives))


def stored_record(window: SharedFile, offset: int, length: int) -> Record:
    """Only a `PieceReader` can have written there, since the file has no name."""
    return Record(*pickle.loads(window.read(offset, length)))
