"""A config's sources, divided into what is trained on and what is scored."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from siglip_jax.data.config import DataConfig
from siglip_jax.data.division import Division, divide, divide_again, divide_as_formerly
from siglip_jax.data.mixture import chain_parts, mix
from siglip_jax.data.overlap import Search
from siglip_jax.data.records import Record, Source
from siglip_jax.data.subsets import limited, only, spread_sample, wide_sample, without

AUTO_HOLDOUT = 0.1
TRAINING_SAMPLE = 1000  # records scored of a source that has nothing held out
DISJOINT = ["scenes:train", "scenes:test"]  # by construction, so a search would only cost time


class Scored(NamedTuple):
    source: Source
    held_out: bool  # If not, `source` is a sample of what is trained on.


class Splits(NamedTuple):
    train: Source
    scored: dict[str, Scored]  # by SOURCE; the first is the one that stands for the run
    division: Division


class RunSources:
    """Each of `train` is scored on its own `tests` split if it has one, or else on its holdout.

    An `evaluation` source replaces all of those. At most `limit` records of each are scored.
    """

    def __init__(
        self,
        config: DataConfig,
        train: list[Source],
        tests: list[Source | None],
        evaluation: Source | None,
        limit: int | None = None,
    ):
        self.config, self.train, self.tests = config, train, tests
        self.evaluation, self.limit = evaluation, limit
        fraction = AUTO_HOLDOUT if config.holdout == "auto" else config.holdout
        self.fractions = [0.0 if evaluation or test else fraction for test in tests]

    @property
    def evaluated(self) -> list[Source]:
        """The sources that are scored, but are no part of a training source."""
        return [source for source in (self.evaluation, *self.tests) if source]

    def divide(self, parent: Division | None = None) -> Division:
        """For a new run. `parent` is the division of the run that it starts from."""
        if self._is_disjoint:
            return Division(((),))
        search = self._search(looking=bool(self.evaluated or any(self.fractions)))
        return divide(search, self.fractions, parent or Division())

    def divide_again(self, earlier: Division) -> Division:
        if self._is_disjoint and not earlier.trained:
            return earlier
        looking = bool(self.evaluated or earlier.withheld)
        return divide_again(self._search(looking, earlier.former), earlier)

    @functools.cached_property
    def former_division(self) -> Division:
        """Of a run that began before run folders kept their division."""
        if self._is_disjoint:
            return Division(((),), former=True)
        search = Search(self.train, (), self.config.checked_records, looking=False, former=True)
        return self.divide_again(divide_as_formerly(search, max(self.fractions)))

    def split(self, division: Division) -> Splits:
        parts, scored = [], {}
        columns = self.config.weights, self.train, self.tests, self.fractions, division.removed
        for name, whole, test, fraction, removed in zip(*columns, strict=True):
            part = whole
            if division.withheld:
                part = without(whole, removed, division.withheld, padded=division.former)
            if fraction and removed:
                test = only(whole, removed)
            parts.append(part)
            if test:
                scored[name] = Scored(limited(test, self.limit), held_out=True)
            elif not self.evaluation:
                sample = spread_sample(part, self.limit or TRAINING_SAMPLE)
                scored[name] = Scored(sample, held_out=False)
        if self.evaluation:
            scored = {self.evaluation.name: Scored(limited(self.evaluation, self.limit), True)}
        return Splits(mix(parts, list(self.config.weights.values())), scored, division)

    @property
    def _is_disjoint(self) -> bool:
        return [source.name for source in self.train + self.evaluated] == DISJOINT

    def _search(self, looking: bool, former: bool = False) -> Search:
        records = chain_parts(map(self._to_search_for, self.evaluated))
        count = self.config.checked_records
        return Search(self.train, records, count, looking=looking, former=former)

    def _to_search_for(self, source: Source) -> Iterator[Record]:
        """With a limit, also some records beyond it: those are likely to be scored later."""
        yield from itertools.islice(limited(source, self.limit).records(), self.limit)
        yield from wide_sample(source, self.config.checked_records)[0] if self.limit else ()
