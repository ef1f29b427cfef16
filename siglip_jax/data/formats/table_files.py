"""Open one or several tables of one format as one source."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import json_tables, parquet
from siglip_jax.data.formats.annotations import open_annotations
from siglip_jax.data.formats.chunks import Chunk
from siglip_jax.data.formats.conversations import OTHER_QUESTION
from siglip_jax.data.formats.delimited import read_delimited
from siglip_jax.data.formats.files import common_folder, suffix
from siglip_jax.data.formats.label_spellings import describe_respellings, respellings
from siglip_jax.data.formats.picture_folders import find_picture_folder, whereabouts
from siglip_jax.data.formats.table_splits import select_split
from siglip_jax.data.formats.tables import LabelledTable, Table
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError

# By suffix. Each gives at least one chunk.
READERS = {"parquet": parquet.read_paths, "json": json_tables.read_json_rows}
READERS |= dict.fromkeys(("jsonl", "ndjson"), json_tables.read_json_lines)


def open_tables(
    name: str, paths: Sequence[str], split: str | None, options: SourceOptions
) -> Source:
    kind = suffix(paths[0])
    if kind == "parquet" and parquet.holds_pictures(paths[0], options):
        return parquet.ParquetShards(name, options, paths)
    readers = [READERS.get(kind, read_delimited)(path, options) for path in paths]
    if kind == "json" and len(paths) == 1:
        content = json_tables.read_json(paths[0], options)
        if json_tables.is_annotations(content):
            return open_annotations(paths[0], content, split, options)
        readers = [iter([json_tables.read_rows(content, paths[0], options)])]
    table = _join(name, paths, readers, options)
    select_split(table, split)
    return table


def _join(
    name: str, paths: Sequence[str], readers: list[Iterator[Chunk]], options: SourceOptions
) -> Table:
    first = next(readers[0])
    readers[0] = itertools.chain([first], readers[0])
    found = find_picture_folder(paths[0], first.table[0], options)
    root = found if len(paths) == 1 else common_folder(paths)
    left_out = collections.Counter[str]()

    def tables() -> Iterator[pa.Table]:
        for path, reader in zip(paths, readers, strict=True):
            folder = found if path == paths[0] else None
            for chunk in reader:
                if chunk.columns.labelled != first.columns.labelled:
                    raise UserError(f"of {paths[0]} and {path}, one has captions and one labels")
                folder = folder or find_picture_folder(path, chunk.table[0], options)
                below = "" if options.image_root else _relative(folder, root)
                left_out.update(chunk.left_out)
                yield chunk.table.set_column(0, "image", _under(below, chunk.table[0]))

    spellings = {}
    if first.columns.labelled:
        is_parquet = suffix(paths[0]) == "parquet"
        names = parquet.stored_class_names(paths[0], first.columns) if is_parquet else None
        labelled = LabelledTable(name, options, tables(), root, names)
        if not (names or options.class_names):  # which may tell any two spellings apart
            if not labelled.own_labels.values:
                raise UserError(f"{name} has a column for labels, but no label in it")
            labelled.respell(spellings := respellings(labelled.label_counts()))
        source: Table = labelled
    else:
        source = Table(name, options, tables(), root)
    source.column_names = first.columns.names
    source.layout = first.layout or f"a table with {first.columns.describe()}"
    source.layout += whereabouts(found, paths[0]) + describe_respellings(spellings)
    if left_out:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        source.layout += f" (rows left out: {counts})"
        if not source.size:
            advice = f"set text_column to {first.columns.text} to take every first answer"
            advice = advice if left_out[OTHER_QUESTION] else "each needs one picture's path"
            raise UserError(f"{name} has no captions, only conversations ({counts}): {advice}")
    return source


def _relative(folder: str, root: str) -> str:
    """A folder that is not below `root` stays absolute."""
    return f"{folder.rstrip('/')}/".removeprefix(f"{root.rstrip('/')}/").rstrip("/")


def _under(folder: str, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts a folder before the relative paths."""
    if not folder:
        return paths
    keep = pc.match_substring_regex(paths, r"^$|^/|://")
    return pc.if_else(keep, paths, pc.binary_join_element_wise(folder, paths, "/"))
