"""The order of training examples in a source with random access: a function of the seed alone."""

import functools
from collections.abc import Sequence

import numpy as np
from grain.experimental import index_shuffle

from siglip_jax.data.records import IndexedSource, content_id
from siglip_jax.errors import UserError


class Permutations:
    """An endless run of shuffled epochs of range(size), computed without storing any."""

    def __init__(self, size: int, *key: int):
        self.size, self.key = size, key

    def __getitem__(self, position: int) -> int:
        epoch, place = divmod(position, self.size)
        seed = _seed(self.key, epoch)
        if self.size < 1024:  # grain's cipher is slow on small ranges, and a poor shuffle of them
            return _small_permutation(self.size, seed)[place]
        return index_shuffle(place, max_index=self.size - 1, seed=seed, rounds=8)


@functools.lru_cache(maxsize=4096)
def _seed(key: tuple[int, ...], epoch: int) -> int:
    return content_id(repr((key, epoch)).encode()) % 2**32


@functools.lru_cache(maxsize=4096)
def _small_permutation(size: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(size).tolist()


class Stratified:
    """Every class once in each round; within a class, every record once before any repeats."""

    def __init__(self, source: IndexedSource, *key: int):
        if not source.class_names:
            raise UserError(f"data.stratify needs class labels, and {source.name} has captions")
        rows = np.argsort(source.labels, kind="stable")
        labels, starts = np.unique(source.labels[rows], return_index=True)
        groups = zip(labels.tolist(), np.split(rows, starts[1:]), strict=True)
        self.classes = [(g, Permutations(len(g), *key, label)) for label, g in groups if label >= 0]
        self.rounds = Permutations(len(self.classes), *key)

    def __getitem__(self, position: int) -> int:
        rows, order = self.classes[self.rounds[position]]
        return int(rows[order[position // len(self.classes)]])


class Schedule:
    """Interleaves the parts of a mixture evenly, in proportion to their weights."""

    PERIOD = 10_000

    def __init__(self, weights: Sequence[float]):
        fractions = np.divide(weights, sum(weights))
        self.counts = np.maximum(np.rint(fractions * self.PERIOD).astype(int), 1)
        parts = np.repeat(np.arange(len(weights)), self.counts)
        ranks = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((ranks + 0.5) / self.counts[parts], kind="stable")
        self.parts, self.ranks = parts[order], ranks[order]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part that each position draws from, and how often that part was drawn before."""
        periods, places = np.divmod(positions, len(self.parts))
        parts = self.parts[places]
        return parts, periods * self.counts[parts] + self.ranks[places]
