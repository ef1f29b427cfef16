"""Parquet files that hold the pictures themselves (the Hugging Face layout), or their paths."""

import bisect
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from siglip_jax.data.classes import Labels
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.chunks import Chunk, by_role
from siglip_jax.data.formats.columns import Columns, find_columns
from siglip_jax.data.formats.files import IMAGE_SUFFIXES, open_binary
from siglip_jax.data.records import Mark, Record, ShardedSource, clean_captions
from siglip_jax.errors import UserError
from siglip_jax.storage import Path

READERS_BYTES = 2 << 30  # for the files that training reads side by side
PAGE_ROWS = 1024  # the most pictures that writers put in a page, which is read whole


class DamagedParquet(UserError):
    """A file that was cut short, or is not Parquet at all."""


class ParquetShards(ShardedSource):
    """img2dataset keeps a row for each download that failed. Such a row is no record."""

    def __init__(self, name: str, options: SourceOptions, shards: Sequence[str]):
        super().__init__(name, options, shards)
        self.columns, schema = _columns(shards[0], options)
        self.layout, self.column_names = f"Parquet with {self.columns.describe()}", schema.names
        # Hugging Face's {bytes, path} without bytes is a picture that has gone missing.
        self.drops_nulls = not pa.types.is_struct(schema.field(self.columns.image).type)
        if self.drops_nulls and (_lists_downloads(schema) or self._has_nulls()):
            self.ignored = ("rows without a picture (failed downloads)",)
        self.most_open = max(1, min(self.most_open, READERS_BYTES // _reader_bytes(shards[0])))
        if self.columns.labelled:
            self.own_labels = self._labels(schema.field(self.columns.text).type)

    def read_from(self, shard: int, start: Mark) -> Iterator[tuple[Record, Mark]]:
        path, row, mark = self.shards[shard], start.position, start
        try:
            for batch, mark in _batches(path, self.columns.used, 64, row):
                columns = [_field(batch[0], "bytes"), _as_texts(batch[1], path)]
                columns += [_as_texts(one, path, "negative_column") for one in batch.columns[2:]]
                for image, text, *more in zip(*(one.to_pylist() for one in columns), strict=True):
                    name, index = f"{path}/{row}", self.record_index(shard, row)
                    row += 1
                    if image is None and self.drops_nulls:
                        continue
                    if self.columns.labelled:
                        record = self.class_record(name, index, image or b"", text)
                    else:
                        record = Record(name, index, image or b"", clean_captions(text))
                    record.negatives = clean_captions(more[0]) if more else ()
                    yield record, mark
        except DamagedParquet:
            yield self.damage(shard, row), mark

    def _labels(self, kind: pa.DataType) -> Labels:
        if pa.types.is_nested(kind):
            raise UserError(f"{self.name} has lists of labels: set label_column to single ones")
        numbers = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if numbers and (names := stored_class_names(self.shards[0], self.columns)):
            return Labels(names=names)
        values = set()
        for shard in self.shards:
            with contextlib.suppress(DamagedParquet):  # which reading the shard will report
                for batch, _ in _batches(shard, [self.columns.text], 65536):
                    values.update(pc.unique(_as_texts(batch[0], shard)).to_pylist())
        return Labels(values - {None, ""}, are_names=not numbers)

    def _has_nulls(self) -> bool:
        with _open(self.shards[0]) as file:
            column = [one.path for one in file.schema].index(self.columns.image)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            counts = (group.column(column).statistics for group in groups)
            return any(count and count.null_count for count in counts)


def holds_pictures(path: str, options: SourceOptions) -> bool:
    """Whether the image column has bytes in it, rather than paths."""
    columns, schema = _columns(path, options)
    kind = schema.field(columns.image).type
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_null(kind):
        return True
    rows = 0
    for batch, _ in _batches(path, [columns.image], rows=64):
        if batch[0].null_count < len(batch):
            return any(isinstance(cell, bytes) for cell in _field(batch[0], "bytes").to_pylist())
        rows += len(batch)
    if not rows:
        raise UserError(f"{path} has no rows")
    return pa.types.is_struct(kind)


def read_paths(path: str, options: SourceOptions) -> Iterator[Chunk]:
    """Of a file that names its pictures."""
    columns, _ = _columns(path, options)
    for batch, _ in _batches(path, list(by_role(columns).values()), rows=65536):
        paths = _cast(_field(batch[0], "path"), pa.string(), path, "image_column")
        cells = {"image": paths, "text": _as_texts(batch[1], path)}
        if columns.negative:
            cells["negative"] = _as_texts(batch[2], path, "negative_column")
        if columns.split:
            with contextlib.suppress(pa.ArrowException):  # Lists, say, are no splits.
                cells["split"] = batch[columns.split].cast(pa.string())
        yield Chunk(pa.table(cells), columns)


def stored_class_names(path: str, columns: Columns) -> list[str] | None:
    """The names that the Hugging Face `datasets` library stores for a label column."""
    with _open(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", "{}")
    try:
        return json.loads(stored)["info"]["features"][columns.text]["names"]
    except (KeyError, TypeError, ValueError, RecursionError):  # absent, or not as it writes them
        return None


def _columns(path: str, options: SourceOptions) -> tuple[Columns, pa.Schema]:
    with _open(path) as file:
        schema = file.schema_arrow
    if _lists_downloads(schema) and not options.image_column:
        pictures = [name for name in schema.names if name in IMAGE_SUFFIXES]
        if pictures:
            options = dataclasses.replace(options, image_column=pictures[0])
        elif any(Path(path.removesuffix(".parquet") + end).exists() for end in (".tar", "")):
            raise UserError(
                f"{path} only lists img2dataset's downloads: name the folder that it is in"
            )
    return find_columns(schema.names, options, path), schema


def _lists_downloads(schema: pa.Schema) -> bool:
    return {"key", "status"} <= set(schema.names)


def _batches(
    path: str, names: Sequence[str], rows: int, start: int = 0
) -> Iterator[tuple[pa.RecordBatch, Mark]]:
    """From the batch whose mark has the position `start`. A mark's offset is an estimate."""
    with _open(path) as file:
        if not set(names) <= set(file.schema_arrow.names):
            raise UserError(f"{path} lacks one of the first file's columns: {', '.join(names)}")
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        firsts = [0, *itertools.accumulate(group.num_rows for group in groups)]
        row_bytes = sum(group.total_byte_size for group in groups) / max(firsts[-1], 1)
        for group in range(bisect.bisect(firsts, start) - 1, len(groups)):
            row = firsts[group]
            for batch in file.iter_batches(rows, [group], names, use_threads=False):
                if row + len(batch) > start:
                    skip = max(start - row, 0)
                    yield batch.select(names)[skip:], Mark(row + skip, int(row * row_bytes))
                row += len(batch)


def _reader_bytes(path: str) -> int:
    """About what an open file holds: a dictionary, and a page before and after decompressing."""
    with _open(path) as file:
        if not (file.num_row_groups and (group := file.metadata.row_group(0)).num_rows):
            return 1
        return 1 + 3 * group.total_byte_size * min(group.num_rows, PAGE_ROWS) // group.num_rows


def _as_texts(column: pa.Array, source: str, option: str = "text_column") -> pa.Array:
    several = isinstance(column.type, pa.ListType | pa.LargeListType)
    return _cast(column, pa.list_(pa.string()) if several else pa.string(), source, option)


def _cast(column: pa.Array, wanted: pa.DataType, source: str, option: str) -> pa.Array:
    try:
        return column.cast(wanted)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise UserError(f"{source}: found {column.type} instead of text: set {option}") from None


def _field(column: pa.Array, name: str) -> pa.Array:
    """Hugging Face stores a picture as {bytes, path}."""
    is_field = pa.types.is_struct(column.type) and column.type.get_field_index(name) >= 0
    return pc.struct_field(column, name) if is_field else column


@contextlib.contextmanager
def _open(path: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    with open_binary(path) as file:
        try:
            # The buffer keeps a large row group from being read whole.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise DamagedParquet(f"{path} is not a sound Parquet file: {error}") from None
        except OSError as error:  # may be the disk or the network, so it must not be skipped
            if error.errno:
                raise OSError(error.errno, error.strerror, path) from error
            raise UserError(f"cannot read {path}: {error}") from None
