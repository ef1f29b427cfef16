"""CSV and TSV as people save them. Every cell stays text."""

import csv
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import quoting
from siglip_jax.data.formats.chunks import Chunk, by_role
from siglip_jax.data.formats.columns import PICTURE_ENDING, Columns
from siglip_jax.data.formats.files import open_text
from siglip_jax.data.formats.headers import Layout, find_layout
from siglip_jax.errors import UserError

# Flickr8k has a picture that was downloaded twice: `1.jpg.1#0`.
CAPTION_NUMBER = rf"({PICTURE_ENDING}[.\d]*)#\d+\s*$"


def read_delimited(path: str, options: SourceOptions) -> Iterator[Chunk]:
    """At least one chunk."""
    with open_text(path, options.encoding) as file:
        layout = find_layout(file, path, options)
        quoted = quoting.is_quoted(file, path, layout)
        wanted = by_role(layout.positions)
        schema = pa.schema({str(position): pa.string() for position in wanted.values()})
        columns = layout.positions.named(layout.header or [str(n + 1) for n in range(layout.width)])
        words = "" if layout.header else f"a table without a header, with {columns.describe()}"
        for line, block in quoting.blocks(file, path, layout, quoted=quoted):
            table = _parse_regular(block, layout, quoted, schema)
            if table is None:
                table = _parse_irregular(block, layout, quoted, schema, path, line)
            table = _without_headers(table, columns) if layout.header else table
            table = _without_caption_numbers(table) if "#" in block else table
            yield Chunk(table.rename_columns(list(wanted)), columns, words)
        yield Chunk(schema.empty_table().rename_columns(list(wanted)), columns, words)


def _parse_regular(block: str, layout: Layout, quoted: bool, schema: pa.Schema) -> pa.Table | None:
    """Arrow is fast, but takes neither rows of uneven length nor spaces before a quote."""
    if quoted and layout.spaced and ' "' in block:
        return None
    encoded, names = block.encode(), list(map(str, range(layout.width)))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(encoded),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(encoded), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, quote_char=quoted and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names),
        )
    except pa.ArrowInvalid:
        return None


def _parse_irregular(
    block: str, layout: Layout, quoted: bool, schema: pa.Schema, path: str, first_line: int
) -> pa.Table:
    """A short row ends in empty cells. A long one is an error: its caption would be cut short."""
    rows = csv.reader(
        io.StringIO(block),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced and quoted,
    )
    columns: dict[int, list[str]] = {int(name): [] for name in schema.names}
    for row in rows:
        if "".join(row[layout.width :]).strip():
            others = "under a header of" if layout.header else "where other rows have"
            raise UserError(
                f"{path}, line {first_line + rows.line_num - 1}: {len(row):,} cells {others} "
                f"{layout.width:,}: put quotes around cells that contain {layout.delimiter!r}"
            )
        for position, cells in columns.items():
            cells.append(row[position] if position < len(row) else "")
    return pa.table(list(columns.values()), schema=schema)


def _without_caption_numbers(table: pa.Table) -> pa.Table:
    if not pc.any(pc.match_substring(table[0], "#")).as_py():
        return table
    paths = pc.replace_substring_regex(table[0], CAPTION_NUMBER, r"\1")
    return pa.table([paths, *table.columns[1:]], schema=table.schema)


def _without_headers(table: pa.Table, columns: Columns) -> pa.Table:
    """Tables that were joined with `cat` repeat the header, which is no pair and no class."""
    image, text = columns.image.strip(), columns.text.strip()
    repeats = pc.equal(pc.utf8_trim(table[0], " \ufeff"), image)
    if not pc.any(repeats).as_py():
        return table
    repeats = pc.and_(repeats, pc.equal(pc.utf8_trim(table[1], " \ufeff"), text))
    return table.filter(pc.invert(repeats))
