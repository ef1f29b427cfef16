"""Parquet files that hold the pictures themselves (the Hugging Face layout), or their paths."""

import contextlib
import json
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.columns import Columns, find_columns
from siglip_jax.data.formats.files import open_binary
from siglip_jax.data.formats.tables import as_text
from siglip_jax.data.records import Record, ShardedSource, clean_captions
from siglip_jax.errors import UserError


class ParquetShards(ShardedSource):
    def __init__(self, name: str, options: SourceOptions, shards: Sequence[str]):
        super().__init__(name, options, shards)
        with _open(shards[0]) as file:
            self.columns = find_columns(file.schema_arrow.names, options, shards[0])
        if self.columns.labelled:
            self.name_classes(stored_class_names(shards[0], self.columns))

    def read_shard(self, shard: int) -> Iterator[Record]:
        path, row = self.shards[shard], 0
        try:
            for batch in _batches(path, self.columns, rows=64):
                images = _field(batch.column(0), "bytes").to_pylist()
                for image, text in zip(images, batch.column(1).to_pylist(), strict=True):
                    name, index = f"{path}/{row}", self.record_index(shard, row)
                    if self.columns.labelled:
                        yield self.class_record(name, index, image or b"", self._label(text))
                    else:
                        yield Record(name, index, image or b"", clean_captions(text))
                    row += 1
        except DamagedParquet:
            yield self.damage(shard, row)

    def _label(self, cell: str | int | None) -> int | None:
        if isinstance(cell, str):
            names = self.class_names or ()
            return names.index(cell) if cell in names else None
        return cell


class DamagedParquet(UserError):
    pass


def holds_pictures(path: str, options: SourceOptions) -> bool:
    """Whether the image column has bytes in it, rather than paths."""
    with _open(path) as file:
        columns = find_columns(file.schema_arrow.names, options, path)
    for batch in _batches(path, columns, rows=64):
        cells = _field(batch.column(0), "bytes").to_pylist()
        return any(isinstance(cell, bytes) for cell in cells)
    return False


def read_parquet(path: str, options: SourceOptions) -> tuple[pa.Table, Columns]:
    """The path and text columns."""
    with _open(path) as file:
        columns = find_columns(file.schema_arrow.names, options, path)
    tables = [
        as_text(pa.table([_field(batch.column(0), "path"), batch.column(1)], columns[:2]), path)
        for batch in _batches(path, columns, rows=65536)
    ]
    if not tables:
        raise UserError(f"{path} has no rows")
    return pa.concat_tables(tables), columns


def stored_class_names(path: str, columns: Columns) -> list[str] | None:
    """The names that the Hugging Face `datasets` library stores for a label column."""
    with _open(path) as file:
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return stored.get("info", {}).get("features", {}).get(columns.text, {}).get("names")


def _batches(path: str, columns: Columns, rows: int) -> Iterator[pa.RecordBatch]:
    with _open(path) as file:
        if not set(columns[:2]) <= set(file.schema_arrow.names):
            raise UserError(f"{path} lacks the columns {columns[:2]} that the first file has")
        text_type = file.schema_arrow.field(columns.text).type
        for batch in file.iter_batches(rows, columns=columns[:2], use_threads=False):
            images, texts = batch.select(columns[:2]).columns
            if not columns.labelled and not pa.types.is_string(text_type):
                texts = as_text(pa.table([pa.nulls(len(texts)), texts], columns[:2]), path)[
                    1
                ].chunk(0)
            yield pa.record_batch([images, texts], columns[:2])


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
