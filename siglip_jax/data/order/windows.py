"""A window: the records that are shuffled together, drawn from all of a host's open shards."""

import collections
import itertools
import math
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from siglip_jax.data.order.partition import Piece
from siglip_jax.data.order.reading import Limit, PieceReader, Read, Region
from siglip_jax.workers.files import SharedFile
from siglip_jax.workers.job import Job

HELD = 2  # windows of a stream: one in use, and one being read
HEADROOM = 1.03  # for long names. What has no room goes the slow way, through the trainer.

_numbers = itertools.count()


class WindowFiles:
    """Used again and again, since fresh memory can cost more than reading into it does."""

    def __init__(self) -> None:
        self._idle: collections.deque[SharedFile] = collections.deque(maxlen=1)
        self._in_use: weakref.WeakSet[SharedFile] = weakref.WeakSet()

    def has_spare(self) -> bool:
        return len(self._in_use) < HELD

    def acquire(self) -> SharedFile:
        """It comes back when no window, batch or call refers to the result any more."""
        file = self._idle.pop() if self._idle else SharedFile.in_memory()
        self._in_use.add(handle := SharedFile(os.dup(file.descriptor)))
        weakref.finalize(handle, self._idle.append, file)
        return handle


class Window:
    """The next records of every piece, in proportion to what is left, so that all end together."""

    file: SharedFile  # once reading has begun

    def __init__(
        self, pieces: Sequence[Piece], limit: Limit, readers: Job[PieceReader], files: WindowFiles
    ):
        self.number = next(_numbers)
        self._pieces, self._readers, self._files = pieces, readers, files
        self._reads: list[Future[Read]] = []
        sizes = np.array([max(piece.size, 1) * piece.fraction for piece in pieces])  # bytes left
        budgets = _byte_budgets(sizes, limit.bytes)
        self._limits = list(map(Limit, _record_budgets(pieces, sizes, limit.records), budgets))
        regions = np.minimum(np.multiply(budgets, HEADROOM), sizes).astype(int)
        self._starts = [0, *regions.cumsum().tolist()]

    def read_ahead(self, fraction: float) -> None:
        """Starts on this fraction of the pieces, unless an earlier window is still in memory."""
        if self._reads or self._files.has_spare():
            self._begin(math.ceil(fraction * len(self._pieces)))

    def finish(self) -> tuple[np.ndarray, list[Piece]]:
        """Each record's offset and length in `file`, and what is left of the pieces."""
        self._begin(len(self._pieces))
        reads, spans, end = [read.result() for read in self._reads], [], self._starts[-1]
        for start, read in zip(self._starts, reads, strict=False):
            lengths = np.array(read.lengths, np.int64)
            offsets, fitted = lengths.cumsum() - lengths, lengths.sum() - len(read.overflow)
            offsets += np.where(offsets < fitted, start, end - fitted)
            spans.append(np.stack([offsets, lengths], axis=1))
            end = self.file.write(end, read.overflow)
        self._reads.clear()
        return np.concatenate(spans), [read.rest for read in reads if read.rest]

    def _begin(self, count: int) -> None:
        for n in range(len(self._reads), min(count, len(self._pieces))):
            if not n:
                self.file = self._files.acquire()
            region = Region(self.file, self._starts[n], self._starts[n + 1])
            arguments = self._pieces[n], self._limits[n], region, len(self._pieces)
            read = self._readers.submit(PieceReader.read, *arguments, affinity=arguments[0].shard)
            self._reads.append(read)


def _record_budgets(pieces: Sequence[Piece], sizes: np.ndarray, records: int) -> list[int]:
    """By the records that each piece has left, once the size of its records is known."""
    is_known = all(piece.marked_position and piece.marked_offset for piece in pieces)
    left = sizes * [one.marked_position / one.marked_offset if is_known else 1 for one in pieces]
    return np.ceil(records * left / left.sum()).astype(int).tolist()


def _byte_budgets(sizes: np.ndarray, limit: int) -> list[int]:
    """For windows of equal size, so that the last mixes as well as the others."""
    windows = math.ceil(sizes.sum() / limit)
    budgets = sizes / windows if windows > 1 else limit * sizes / sizes.sum()
    return np.ceil(budgets).astype(int).tolist()
