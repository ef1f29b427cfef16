"""Tables of image paths with captions or labels. Opening one runs no Python for each row."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from siglip_jax.data.classes import NO_NUMBER, Labels
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.row_file import RowFile
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import IndexedSource, Record, clean_captions
from siglip_jax.errors import UserError
from siglip_jax.storage import absolute, is_remote


class Table(IndexedSource):
    """A chunk has the columns `image` and `text`, and may have `negative` and `split`.

    The paths in `image` are relative to `root`. Captions and hard negatives may come in lists.
    """

    text_sample = sys.maxsize

    def __init__(self, name: str, options: SourceOptions, chunks: Iterable[pa.Table], root: str):
        super().__init__(name, options)
        self.root = absolute(options.image_root) if options.image_root else root
        self.split_cells: list[pa.Array] = []  # for each row; null if its chunk has none
        self._has_negatives = False
        self.rows = RowFile(self._batches(chunks))
        self.size = len(self.rows)

    def keep(self, wanted: np.ndarray) -> None:
        """Drops the rows for which `wanted` is false."""
        self.rows.keep(wanted)
        self.size = len(self.rows)

    def has_texts(self, rows: np.ndarray) -> bool:
        """By a sample of the `rows` that are true."""
        indices = np.flatnonzero(rows)
        sample = indices[:: len(indices) // 200 + 1].tolist()
        texts = {text.lower() for i in sample for text in clean_captions(self.rows[i][0][1:])}
        return bool(texts - ({"-1", *NO_NUMBER} if self.own_labels else set()))

    def has_negatives(self) -> bool:
        return self._has_negatives

    def paths(self) -> Iterator[str]:
        return (Table.record(self, index).name for index in range(self.size))

    def signature(self) -> Iterator[bytes]:
        yield self.rows.digest

    def _batches(self, chunks: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        for batch in (_without_blank_rows(b) for chunk in chunks for b in chunk.to_batches()):
            names = batch.schema.names
            self.split_cells.append(batch["split"] if "split" in names else pa.nulls(len(batch)))
            has_negatives = "negative" in names and batch["negative"].null_count < len(batch)
            self._has_negatives |= has_negatives
            yield batch.select([name for name in names if name != "split"])

    def record(self, index: int) -> Record:
        (path, *texts), negatives = self.rows[index]
        path, captions = path.strip().replace("\\", "/"), clean_captions(texts)
        if not path:
            name = f"{self.name}, pair {index + 1}"
            return Record(name, index, BadImage("no image path"), captions)
        path = path if is_remote(path) else os.path.join(self.root, path.removeprefix("./"))
        if negatives:
            return Record(path, index, path, captions, negatives=clean_captions(negatives))
        return Record(path, index, path, captions)


class LabelledTable(Table):
    """The second column holds class names, or numbers that index `names`."""

    own_labels: Labels
    are_names = False  # whether even a number is a name

    def __init__(
        self,
        name: str,
        options: SourceOptions,
        chunks: Iterable[pa.Table],
        root: str,
        names: Sequence[str] | None = None,
    ):
        self._cells: list[pa.Array] = []
        super().__init__(name, options, chunks, root)
        cells, self._cells = pa.chunked_array(self._cells, pa.string()), []
        values = pc.unique(cells)
        self._values, self._value_of_row = values.to_pylist(), pc.index_in(cells, values).to_numpy()
        self.own_labels = Labels(set(filter(None, self._values)), names or (), self.are_names)

    def label_counts(self) -> dict[str, int]:
        counts = np.bincount(self._value_of_row, minlength=len(self._values)).tolist()
        return {value: count for value, count in zip(self._values, counts, strict=True) if value}

    def respell(self, spellings: Mapping[str, str]) -> None:
        self._values = [spellings.get(value, value) for value in self._values]
        self.own_labels = Labels(set(filter(None, self._values)), self.own_labels.names)

    def keep(self, wanted: np.ndarray) -> None:
        """Its classes stay those of the whole table."""
        super().keep(wanted)
        self._value_of_row = self._value_of_row[wanted]

    def name_classes(self, splits: Sequence[Labels] = ()) -> None:
        super().name_classes(splits)
        labels = [-1 if (one := self.classes.label(v)) is None else one for v in self._values]
        self.labels = np.array(labels, np.int32)[self._value_of_row]

    def signature(self) -> Iterator[bytes]:
        """Classes that only other splits have are no part of this one's pairs."""
        yield from super().signature()
        names, numeric = self.classes.names, self.own_labels.numeric
        if not numeric:
            found = {self._values[n] for n in np.flatnonzero(np.bincount(self._value_of_row))}
            labels = map(self.classes.label, sorted(filter(None, found)))
            names = tuple(names[label] for label in labels if label is not None)
        yield repr((names, self.templates)).encode()
        if numeric and list(self.classes.label_of) != list(range(len(names))):
            yield repr(self.classes.label_of).encode()

    def _batches(self, chunks: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        for batch in super()._batches(chunks):
            if pa.types.is_list(batch[1].type):
                raise UserError(
                    f"{self.name} has lists of labels: give each label a row of its own"
                )
            self._cells.append(pc.utf8_trim_whitespace(batch[1].fill_null("")))
            yield batch

    def record(self, index: int) -> Record:
        row, value = super().record(index), self._values[self._value_of_row[index]]
        return self.class_record(row.name, index, row.image, value, row.negatives)


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Also drops the `._x.jpg` files that a listing made on a Mac includes."""
    paths, texts = batch.columns[:2]
    paths = pc.utf8_trim_whitespace(paths.fill_null(""))
    drop = pc.equal(paths, "")
    if drop.true_count and pa.types.is_string(texts.type):
        drop = pc.and_(drop, pc.equal(pc.utf8_trim_whitespace(texts.fill_null("")), ""))
    joined = bytes(paths.buffers()[2] or b"")
    if b"._" in joined or b".DS_Store" in joined:  # many times quicker than the expression
        drop = pc.or_(drop, pc.match_substring_regex(paths, r"(^|[/\\])(\._[^/\\]*|\.DS_Store)$"))
    return batch.filter(pc.invert(drop)) if drop.true_count else batch
