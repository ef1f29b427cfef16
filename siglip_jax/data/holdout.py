"""Split off pictures for evaluation by their content, so that a copy cannot stay in training."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from siglip_jax.data.batches import identified
from siglip_jax.data.records import IndexedSource, Record, ShardedSource, Source
from siglip_jax.errors import UserError

SCAN = 20_000  # records read from each source to choose the pictures, however large it is


def hold_out(sources: Sequence[Source], share: float) -> tuple[list[Source], list[Source]]:
    """The training and evaluation parts of each source.

    The pictures with the lowest hashes are held out. Records beyond the scan may be copies of
    them: those are recognised by `Source.withheld` when they are read.
    """
    scans = [identified(source.sample(SCAN)) for source in sources]
    pictures = sorted({picture for scan in scans for picture in scan.values()})
    if len(pictures) < 2:
        names = ", ".join(source.name for source in sources)
        raise UserError(
            f"{names}: found {len(pictures)} different pictures with a caption, too few for a "
            "holdout: run `siglip data` on the source to see why"
        )
    count = min(max(round(share * len(pictures)), 1), len(pictures) - 1)
    withheld = frozenset(pictures[:count])
    train: list[Source] = []
    held_out: list[Source] = []
    for source, scan in zip(sources, scans, strict=True):
        chosen = [index for index, picture in scan.items() if picture in withheld]
        if isinstance(source, IndexedSource):
            train.append(Rows(source, np.delete(np.arange(source.size), chosen)))
            held_out.append(Rows(source, np.array(chosen, int)))
        elif isinstance(source, ShardedSource):
            train.append(ShardsWithout(source, frozenset(chosen)))
            held_out.append(Scanned(source, frozenset(chosen)))
        train[-1].withheld = withheld
    return train, held_out


class Rows(IndexedSource):
    def __init__(self, whole: IndexedSource, rows: np.ndarray):
        super().__init__(whole.name, whole.options)
        self.whole, self.rows = whole, rows
        self.size, self.class_names = len(rows), whole.class_names
        self.text_sample = whole.text_sample

    def take(self, indices: Sequence[int]) -> list[Record]:
        return self.whole.take(self.rows[list(indices)].tolist())

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.whole.labels[self.rows]

    def signature(self) -> Iterator[bytes]:
        yield from self.whole.signature()
        yield repr(sorted(self.withheld)).encode()


class ShardsWithout(ShardedSource):
    def __init__(self, whole: ShardedSource, indices: frozenset[int]):
        super().__init__(whole.name, whole.options, whole.shards)
        self.whole, self.indices, self.class_names = whole, indices, whole.class_names

    def read_shard(self, shard: int) -> Iterator[Record]:
        return (r for r in self.whole.read_shard(shard) if r.index not in self.indices)


class Scanned(Source):
    """The chosen records from the start of a stream."""

    def __init__(self, whole: ShardedSource, indices: frozenset[int]):
        super().__init__(whole.name, whole.options)
        self.whole, self.indices = whole, indices
        self.size, self.class_names = len(indices), whole.class_names

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        chosen = (record for record in self.whole.sample(SCAN) if record.index in self.indices)
        return itertools.islice(chosen, host, self.size, hosts)

    def sample(self, limit: int) -> Iterator[Record]:
        return itertools.islice(self.records(), limit)
