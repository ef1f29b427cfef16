"""Parts of a source."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from siglip_jax.data.records import IndexedSource, Mark, Record, ShardedSource, Source, content_id

# A sample of a stream is drawn from at least so many records, at the start of so many shards.
SAMPLED_RECORDS, SAMPLED_SHARDS = 20_000, 32


def wide_sample(
    whole: Source, count: int, from_start: bool = False
) -> tuple[Iterator[Record], bool]:
    """About `count` records from all over a source, and whether fewer would mean all of them."""
    if not isinstance(whole, ShardedSource) or len(whole.shards) == 1 or from_start:
        return whole.sample(count), True
    shards = len(whole.shards)
    size = whole.size or shards * sum(1 for _ in itertools.islice(whole.read_shard(0), count))
    if size <= count:
        return whole.sample(count), True
    wanted = min(shards, count, max(SAMPLED_SHARDS, math.ceil(shards * count / size)))
    chosen = np.linspace(0, shards - 1, wanted, dtype=int).tolist()
    starts = (itertools.islice(whole.read_shard(shard), count // wanted) for shard in chosen)
    return itertools.chain.from_iterable(starts), False


def only(whole: Source, indices: Collection[int]) -> Source:
    if isinstance(whole, IndexedSource):
        return Rows(whole, np.array(sorted(indices), int))
    return Chosen(whole, lambda: indices, len(indices))


def without(
    whole: Source, indices: Collection[int], withheld: frozenset[int], *, padded: bool
) -> Source:
    """The other records. Any of them whose picture is `withheld` becomes padding when it is drawn.

    A stream may hold whole shards of those, so it passes over them, unless it is to be `padded`.
    """
    rest: Source
    if isinstance(whole, IndexedSource):
        rest = Rows(whole, np.delete(np.arange(whole.size), list(indices)))
    else:
        assert isinstance(whole, ShardedSource)
        rest = ShardsWithout(whole, frozenset(indices), frozenset() if padded else withheld)
        if whole.size is not None and not padded:
            rest.size = whole.size - len(indices)
    rest.withheld = withheld
    return rest


def spread_sample(whole: Source, count: int) -> Source:
    """At most `count` records from all over a source, which may be sorted by class."""
    if isinstance(whole, IndexedSource):
        sample: Source = Rows(whole, whole.sample_rows(count))
    else:

        def draw() -> list[int]:
            records, _ = wide_sample(whole, max(2 * count, SAMPLED_RECORDS))
            indices = (record.index for record in records)
            return heapq.nsmallest(count, indices, key=lambda index: content_id(b"%d" % index))

        sample = Chosen(whole, draw)
    sample.withheld = whole.withheld
    return sample


def limited(whole: Source, limit: int | None) -> Source:
    """What a `limit` on an evaluation applies to. The first records of classes may all be one."""
    return spread_sample(whole, limit) if limit and whole.class_names else whole


class _Part(Source):
    """It has the whole's name and classes."""

    def __init__(self, whole: Source, size: int | None = None):
        Source.__init__(self, whole.name, whole.options)
        self.class_names, self.size = whole.class_names, size


class Rows(_Part, IndexedSource):
    def __init__(self, whole: IndexedSource, rows: np.ndarray):
        super().__init__(whole, len(rows))
        self.whole, self.rows, self.suits_workers = whole, rows, whole.suits_workers
        self.text_sample, self.chunk = whole.text_sample, whole.chunk

    def take(self, indices: Sequence[int]) -> list[Record]:
        return self.whole.take(self.rows[list(indices)].tolist())

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.whole.labels[self.rows]

    def signature(self) -> Iterator[bytes]:
        yield from self.whole.signature()
        yield repr(sorted(self.withheld)).encode()


class ShardsWithout(_Part, ShardedSource):
    def __init__(self, whole: ShardedSource, indices: frozenset[int], pictures: frozenset[int]):
        super().__init__(whole)
        self.whole, self.indices, self.pictures = whole, indices, pictures
        self.shards, self.most_open = whole.shards, whole.most_open

    def read_from(self, shard: int, start: Mark) -> Iterator[tuple[Record, Mark]]:
        return (pair for pair in self.whole.read_from(shard, start) if self._keeps(pair[0]))

    def _keeps(self, record: Record) -> bool:
        if self.pictures and isinstance(record.image, bytes):
            return (
                record.index not in self.indices and content_id(record.image) not in self.pictures
            )
        return record.index not in self.indices


class Chosen(_Part):
    """The records of a stream whose indices `choose` gives."""

    def __init__(
        self, whole: Source, choose: Callable[[], Collection[int]], size: int | None = None
    ):
        super().__init__(whole, size)
        assert isinstance(whole, ShardedSource)
        self.whole, self.choose = whole, functools.cache(choose)

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        return itertools.islice(self._read(), host, None, hosts)

    def _read(self) -> Iterator[Record]:
        for shard, group in itertools.groupby(sorted(self.choose()), self.whole.shard_of):
            indices = set(group)
            chosen = (record for record in self.whole.read_shard(shard) if record.index in indices)
            yield from itertools.islice(chosen, len(indices))
