"""Partition an epoch's shards among hosts, so that none repeats its records sooner than another."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax.data.records import Mark, ShardedSource

COUNTED_BYTES = 64 << 20  # A source is partitioned by records up to this size, and then by bytes.
PERIOD = 32  # parts into which a shard of unknown length can be cut


class Piece(NamedTuple):
    """A shard's records from `position` on, for which `low <= position % period < high`."""

    shard: int
    size: int  # of the whole shard, in bytes
    low: int = 0
    high: int = 1
    period: int = 1
    position: int = 0
    marked_position: int = 0
    marked_offset: int = 0

    @property
    def mark(self) -> Mark:
        return Mark(self.marked_position, self.marked_offset)

    @property
    def fraction(self) -> float:
        """About how much of its shard it is. A compressed shard's offsets go beyond its size."""
        left = max(1 - self.marked_offset / max(self.size, 1), 0.01)
        return left * (self.high - self.low) / self.period

    def from_record(self, position: int, mark: Mark) -> "Piece":
        return self._replace(
            position=position, marked_position=mark.position, marked_offset=mark.offset
        )

    def holds(self, position: int) -> bool:
        return position >= self.position and self.low <= position % self.period < self.high


class Partition:
    """Each epoch's records go to the hosts once, in parts that are as equal as can be told.

    Any difference that is left cannot add up: the parts stay the same for as many epochs as there
    are hosts, and rotate, so that each host has then read the whole source exactly once.
    """

    def __init__(self, source: ShardedSource, hosts: int, *key: int):
        self.source, self.hosts, self.key = source, hosts, key

    def of_epoch(self, epoch: int, host: int) -> list[Piece]:
        """In the order of reading."""
        rounds, rotation = divmod(epoch, self.hosts)
        sizes = self.source.shard_sizes
        shards = np.random.default_rng([*self.key, rounds]).permutation(len(sizes)).tolist()
        pieces = self.part_of([Piece(n, sizes[n]) for n in shards], (host + rotation) % self.hosts)
        order = np.random.default_rng([*self.key, epoch, host + 1]).permutation(len(pieces))
        return [pieces[n] for n in order]

    def part_of(self, pieces: Sequence[Piece], host: int) -> list[Piece]:
        """Laid end to end and cut into equal lengths, so at most two of a host's are cut."""
        if self.hosts == 1 or not pieces:
            return list(pieces)
        lengths = self._counts or self.source.shard_sizes
        weights = np.array([max(lengths[piece.shard], 1e-6) * piece.fraction for piece in pieces])
        starts = np.cumsum(weights) - weights
        cuts = weights.sum() * np.array([[host], [host + 1]]) / self.hosts
        first, last = ((cuts - starts) / weights).clip(0, 1)
        mine = np.flatnonzero(first < last).tolist()
        cut = (self._cut(pieces[n], first[n], last[n]) for n in mine)
        return [piece for piece in cut if piece.low < piece.high]

    def _cut(self, piece: Piece, first: float, last: float) -> Piece:
        if piece.period == 1:
            period = PERIOD * math.ceil(self.hosts / len(self.source.shards))
            period = max(self._counts[piece.shard], 1) if self._counts else period
            piece = piece._replace(high=period, period=period)
        low, high = (piece.low + round(cut * (piece.high - piece.low)) for cut in (first, last))
        return piece._replace(low=low, high=high)

    @functools.cached_property
    def _counts(self) -> list[int] | None:
        if sum(self.source.shard_sizes) > COUNTED_BYTES:
            return None
        return [sum(1 for _ in self.source.read_shard(n)) for n in range(len(self.source.shards))]
