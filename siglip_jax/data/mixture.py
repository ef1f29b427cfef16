"""Several sources as one."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from siglip_jax.data.records import Record, Source


class Mixture(Source):
    """Training draws from the parts by weight; an ordered pass reads one after the other."""

    def __init__(self, parts: Sequence[Source], weights: Sequence[float]):
        super().__init__(" + ".join(part.name for part in parts), parts[0].options)
        self.parts, self.weights = parts, weights
        self.withheld = frozenset().union(*(part.withheld for part in parts))
        self.text_sample = min(part.text_sample for part in parts) * len(parts)
        if all(part.size is not None for part in parts):
            self.size = sum(part.size or 0 for part in parts)
        if len({part.class_names for part in parts}) == 1:
            self.class_names = parts[0].class_names

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        return chain_parts(part.records(host, hosts) for part in self.parts)

    def sample(self, limit: int) -> Iterator[Record]:
        return chain_parts(part.sample(limit // len(self.parts)) for part in self.parts)

    def signature(self) -> Iterator[bytes]:
        for part, weight in zip(self.parts, self.weights, strict=True):
            yield repr(float(weight)).encode()
            yield from part.signature()


def mix(parts: Sequence[Source], weights: Sequence[float]) -> Source:
    return parts[0] if len(parts) == 1 else Mixture(parts, weights)


def parts_of(train: Source) -> tuple[Sequence[Source], Sequence[float]]:
    """With their weights."""
    return (train.parts, train.weights) if isinstance(train, Mixture) else ([train], [1.0])


def chain_parts(parts: Iterable[Iterable[Record]]) -> Iterator[Record]:
    """Each part's records in order, with indices that no other part's have."""
    for part, records in enumerate(parts):
        yield from (dataclasses.replace(one, index=part << 54 | one.index) for one in records)
