"""Open one or several tables of one format as one source."""

import os
from collections.abc import Sequence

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
    parts: list[tuple[pa.Table, Columns]] = []
    if kind == "json":
        if len(paths) > 1:
            raise UserError(f"{name} matches {len(paths)} JSON files: name one")
        content = json_tables.read_json(paths[0], options)
        if split or not isinstance(content, list):
            return json_tables.open_annotations(paths[0], content, split, options)
        rows, columns = json_tables.table_of_rows(content, name, options)
        parts.append((as_text(rows, name), columns))
    else:
        parts += [READERS.get(kind, read_delimited)(path, options) for path in paths]
    first, columns = parts[0]
    root = common_folder(paths)
    tables = []
    for path, (table, its_columns) in zip(paths, parts, strict=True):
        if (its_columns.labelled, table.schema.types) != (columns.labelled, first.schema.types):
            raise UserError(f"{path} and {paths[0]} have different kinds of columns")
        below = "" if options.image_root else os.path.dirname(path).removeprefix(root).lstrip("/")
        tables.append(pa.table([_under(below, table[0]), table[1]], ["image", "text"]))
    if not columns.labelled:
        return Table(name, options, pa.concat_tables(tables), root)
    names = parquet.stored_class_names(paths[0], columns) if kind == "parquet" else None
    return LabelledTable(name, options, pa.concat_tables(tables), root, names)


def _under(folder: str, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts a folder before the relative paths."""
    if not folder:
        return paths
    keep = pc.match_substring_regex(paths, r"^$|^/|://")
    return pc.if_else(keep, paths, pc.binary_join_element_wise(folder, paths, "/"))
