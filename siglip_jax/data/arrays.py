"""Arrays that go to a model as they are: items of a dataset, or ready batches from an iterator."""

import abc
import dataclasses
import functools
import itertools
import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from siglip_jax.data.config import DataConfig
from siglip_jax.data.division import Division
from siglip_jax.data.formats.items import as_captions, field
from siglip_jax.data.pipeline import TrainBatch
from siglip_jax.data.records import Record, Source, content_id
from siglip_jax.data.sources import open_source
from siglip_jax.data.splits import RunSources, Scored, Splits
from siglip_jax.errors import UserError, require
from siglip_jax.sharding import own_rows

CHUNK = 256  # items that an ordered pass stacks at a time
# The keys of `data:` that mean something for arrays.
KEYS = ("source", "eval_source", "image_column", "text_column", "checked_records", "workers")

logger = logging.getLogger(__name__)


def open_dataset(data: Any, options: DataConfig, reads_files: bool, tokenizer: Any) -> Source:
    """Pictures and strings become a usual source, if the model `reads_files`."""
    if isinstance(data, Source):
        return data
    image, text = _column_names(options)
    if hasattr(data, "iloc"):  # A pandas table is indexed by its columns.
        data = data.to_dict("records")
    if isinstance(data, Mapping) and {image, text} <= data.keys():
        data = _Columns(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return Batches(data, options, tokenizer)
    is_dataset = not isinstance(data, Mapping) and 0 < len(data) < sys.maxsize
    if not is_dataset or (reads_files and as_captions(field(data[0], text)) is not None):
        return open_source(data, options)
    return Items(data, options, tokenizer)


class Ready(Source):
    """It has batches where other sources have records."""

    layout = "arrays"
    example: TrainBatch

    def __init__(self, data: Any, options: DataConfig, tokenizer: Any):
        super().__init__(f"<{type(data).__name__}>", options)
        self._data, self._tokenizer, self._columns = data, tokenizer, _column_names(options)
        for key in dataclasses.fields(options):
            is_default = getattr(options, key.name) == getattr(DataConfig(), key.name)
            require(is_default or key.name in KEYS, f"data.{key.name} does not apply to arrays")

    @abc.abstractmethod
    def batches(
        self, size: int, seed: int, host: int, hosts: int, positions: Sequence[Any] | None
    ) -> Generator[TrainBatch, None, None]:
        """As `training_batches`."""

    @abc.abstractmethod
    def in_order(self, limit: int | None, host: int = 0, hosts: int = 1) -> Iterator[TrainBatch]:
        """This host's part of up to `limit` pairs, always the same ones."""

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        return iter(())

    def sample(self, limit: int) -> Iterator[Record]:
        return iter(())

    def _batch(self, images: Any, texts: Any, position: Any = None) -> TrainBatch:
        if isinstance(texts, np.ndarray) and texts.dtype.kind in "UO" and self._tokenizer:
            texts = self._tokenizer(texts.tolist())
        fields = {"image": jax.tree.leaves(images), "text": jax.tree.leaves(texts)}
        for name, arrays in fields.items():
            needs = "image_size= and tokenizer=" if name == "image" else "tokenizer="
            require(
                arrays and all(a.ndim and a.dtype.kind not in "USO" for a in arrays),
                f"each {name} in {self.name} must be numbers, with a row for each pair; to train a "
                f"module of your own on files or strings, give `fit` {needs} and a dataset",
            )
        lengths = {len(array) for arrays in fields.values() for array in arrays}
        require(len(lengths) == 1, f"a batch of {self.name} has {sorted(lengths)} rows at once")
        rows = lengths.pop()
        image_ids, text_ids = (_row_ids(arrays) for arrays in fields.values())
        labels, valid = np.full(rows, -1), np.ones(rows, bool)
        return TrainBatch(images, texts, image_ids, text_ids, labels, valid, [], [], position)


class Items(Ready):
    """Shuffled anew in each epoch. The order depends on the seed alone, so it resumes exactly."""

    size: int

    def __init__(self, data: Any, options: DataConfig, tokenizer: Any):
        super().__init__(data, options, tokenizer)
        self.size = len(data)
        self.example = self._take(range(min(2, self.size)))

    def batches(
        self, size: int, seed: int, host: int, hosts: int, positions: Sequence[Any] | None
    ) -> Generator[TrainBatch, None, None]:
        require(size <= self.size, f"{self.size:,} pairs are fewer than one batch of {size:,}")

        @functools.lru_cache(2)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(self.size)

        for start in itertools.count(positions[0].get("items", 0) if positions else 0, size):
            own = range(start + size * host // hosts, start + size * (host + 1) // hosts)
            indices = [order(n // self.size)[n % self.size] for n in own]
            yield self._take(indices)._replace(position={"items": start + size})

    def in_order(self, limit: int | None, host: int = 0, hosts: int = 1) -> Iterator[TrainBatch]:
        count = min(limit or self.size, self.size)
        own = (np.arange(count) * self.size // count)[host::hosts]
        return (self._take(own[start : start + CHUNK]) for start in range(0, len(own), CHUNK))

    def signature(self) -> Iterator[bytes]:
        yield repr(self.size).encode()
        for batch, again in zip(self.in_order(1000), self.in_order(1000), strict=True):
            # What a dataset augments at random says nothing of whether it has changed.
            pairs = (batch.image_ids, again.image_ids), (batch.text_ids, again.text_ids)
            yield b"".join(ids.tobytes() for ids, others in pairs if (ids == others).all())

    def _take(self, indices: Iterable[Any]) -> TrainBatch:
        items = [self._data[int(index)] for index in indices]
        return self._batch(*(self._stacked(items, column) for column in self._columns))

    def _stacked(self, items: list[Any], column: str) -> Any:
        values = [_pytree(item, column) for item in items]
        require(
            all(value is not None for value in values),
            f"an item of {self.name} has no {column!r}: give items such as {{'image': array, "
            "'text': array}, or one such dict of whole columns",
        )
        try:
            return jax.tree.map(lambda *rows: np.stack(rows), *values, is_leaf=_is_list)
        except ValueError as error:
            raise UserError(f"the {column}s of {self.name} differ in shape ({error})") from None


class Batches(Ready):
    """Each host's iterator gives that host's rows. One that can start again does so at its end."""

    def __init__(self, data: Any, options: DataConfig, tokenizer: Any):
        super().__init__(data, options, tokenizer)
        require(isinstance(data, Iterable), f"{self.name} is no SOURCE, dataset or iterator")
        self._rest = map(self._converted, data)
        first = next(self._rest, None)
        if first is None:
            raise UserError(f"the iterator {self.name} is empty")
        self.example, self.rows = first, len(first.valid)

    def batches(
        self, size: int, seed: int, host: int, hosts: int, positions: Sequence[Any] | None
    ) -> Generator[TrainBatch, None, None]:
        if positions:
            logger.warning("An iterator cannot be rewound, so the batches go on from where it is")
        batches: Iterator[TrainBatch] = itertools.chain([self.example], self._rest)
        while first := next(batches, None):
            yield from map(self._padded, itertools.chain([first], batches))
            batches = map(self._converted, self._data)
        raise UserError("the iterator has ended before the last step")

    def in_order(self, limit: int | None, host: int = 0, hosts: int = 1) -> Iterator[TrainBatch]:
        """Only its first batch, which was kept."""
        return iter([self.example])

    def _converted(self, batch: Any) -> TrainBatch:
        def as_numpy(value: Any) -> np.ndarray:  # a copy, since a loader may reuse its buffers
            return np.array(own_rows(value) if isinstance(value, jax.Array) else value)

        fields = (_pytree(batch, column) for column in self._columns)
        return self._batch(*(jax.tree.map(as_numpy, f, is_leaf=_is_list) for f in fields))

    def _padded(self, batch: TrainBatch) -> TrainBatch:
        missing = self.rows - len(batch.valid)
        require(missing >= 0, f"a batch has {len(batch.valid)} rows, but the first had {self.rows}")
        if not missing:
            return batch
        rows = np.arange(self.rows) % len(batch.valid)
        padded = TrainBatch._make([*jax.tree.map(lambda x: x[rows], batch[:6]), *batch[6:]])
        return padded._replace(valid=np.arange(self.rows) < len(batch.valid))


class ReadySources(RunSources):
    """Nothing is held out of arrays, but scores say so if the same arrays were trained on."""

    def divide(self, parent: Division | None = None) -> Division:
        train, most = self.train[0], self.config.checked_records
        assert isinstance(train, Ready)
        if not (self.evaluation and train.size):
            return Division(((),))
        trained = frozenset(i for batch in train.in_order(most) for i in batch.image_ids.tolist())
        return Division(((),), trained=trained, checked=most if most < train.size else None)

    def divide_again(self, earlier: Division) -> Division:
        division = self.divide()
        return dataclasses.replace(division, trained=division.trained | earlier.trained)

    def split(self, division: Division) -> Splits:
        scored = self.evaluation or self.train[0]
        return Splits(self.train[0], {scored.name: Scored(scored, bool(self.evaluation))}, division)


class _Columns:
    """A dict of whole columns, as a dataset."""

    def __init__(self, columns: Mapping[str, Any]):
        self._columns = jax.tree.map(
            lambda x: x if _is_list(x) else np.asarray(x), dict(columns), is_leaf=_is_list
        )
        lengths = set(map(len, jax.tree.leaves(self._columns, is_leaf=_is_list)))
        require(len(lengths) == 1, f"the columns of the data differ in length: {sorted(lengths)}")
        self._length = lengths.pop()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return jax.tree.map(lambda column: column[index], self._columns, is_leaf=_is_list)


def _column_names(options: DataConfig) -> tuple[str, str]:
    return options.image_column or "image", options.text_column or "text"


def _row_ids(arrays: list[np.ndarray]) -> np.ndarray:
    rows = (b"".join(part.tobytes() for part in row) for row in zip(*arrays, strict=True))
    return np.array([content_id(row) for row in rows], np.uint64)


def _pytree(item: Any, column: str) -> Any:
    """A tokenizer's result is often a mapping that JAX does not know."""
    value = field(item, column)
    return dict(value) if isinstance(value, Mapping) else value


def _is_list(value: Any) -> bool:
    return isinstance(value, list)
