"""Open one or several tables of one format as one source."""

import itertools
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import json_tables, parquet
from siglip_jax.data.formats.columns import Columns
from siglip_jax.data.formats.delimited import read_delimited
from siglip_jax.data.formats.files import common_folder, suffix
from siglip_jax.data.formats.tables import LabelledTable, Table, as_text
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError

READERS = {
    "jsonl": json_tables.read_json_lines,
    "ndjson": json_tables.read_json_lines,
    "parquet": parquet.read_parquet,
}


def open_tables(
    name: str, paths: Sequence[str], split: str | None, options: SourceOptions
) -> Source:
    kind = suffix(paths[0])
    if kind == "parquet" and parquet.holds_pictures(paths[0], options):
        return parquet.ParquetShards(name, options, paths)
    root, read = common_folder(paths), READERS.get(kind, read_delimited)
    chunks: Iterator[tuple[str, pa.Table, Columns]]
    chunks = ((path, *chunk) for path in paths for chunk in read(path, options))
    if kind == "json":
        if len(paths) > 1:
            raise UserError(f"{name} matches {len(paths)} JSON files: name one")
        content = json_tables.read_json(paths[0], options)
        if split or not isinstance(content, list):
            return json_tables.open_annotations(paths[0], content, split, options)
        rows, columns = json_tables.table_of_rows(content, name, options)
        chunks = iter([(paths[0], as_text(rows, name), columns)])
    first = next(chunks)
    columns = first[2]

    def tables() -> Iterator[pa.Table]:
        for path, table, its_columns in itertools.chain([first], chunks):
            if its_columns.labelled != columns.labelled:
                raise UserError(f"of {paths[0]} and {path}, one has captions and one has labels")
            below = "" if options.image_root else os.path.dirname(path).removeprefix(root)
            yield pa.table([_under(below.lstrip("/"), table[0]), table[1]], ["image", "text"])

    if not columns.labelled:
        return Table(name, options, tables(), root)
    names = parquet.stored_class_names(paths[0], columns) if kind == "parquet" else None
    return LabelledTable(name, options, tables(), root, names)


def _under(folder: str, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts a folder before the relative paths."""
    if not folder:
        return paths
    keep = pc.match_substring_regex(paths, r"^$|^/|://")
    return pc.if_else(keep, paths, pc.binary_join_element_wise(folder, paths, "/"))
