"""CSV and TSV as people save them. Every cell stays text."""

import collections
import csv
import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.csv

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.columns import Columns, find_columns, is_usual
from siglip_jax.data.formats.files import open_text
from siglip_jax.errors import UserError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # lines
BLOCK = 1 << 22  # characters parsed at a time


class StrayQuote(UserError):
    """A cell starts with a quotation mark, but is not a quoted cell."""


class Layout(NamedTuple):
    header: list[str]
    line: int  # of the header
    delimiter: str
    spaced: bool  # typed as `a.jpg, "a caption"`
    quoted: bool = True


def read_delimited(path: str, options: SourceOptions) -> Iterator[tuple[pa.Table, Columns]]:
    """The image and text columns, in at least one chunk."""
    with open_text(path, options.encoding) as file:
        layout, columns = _find_header(file, path, options)
        if layout.delimiter == "\t":
            layout = layout._replace(quoted=_is_quoted(file, path, layout))
        wanted = [layout.header.index(name) for name in (columns.image, columns.text)]
        schema = pa.schema({str(column): pa.string() for column in wanted})
        yield schema.empty_table(), columns
        for line, block in _blocks(file, path, layout):
            table = _parse_regular(block, layout, schema)
            if table is None:
                rows = _irregular_rows(block, layout, path, line)
                cells = [{str(column): row[column] for column in wanted} for row in rows]
                table = pa.Table.from_pylist(cells, schema)
            yield table, columns


def _is_quoted(file: IO[str], path: str, layout: Layout) -> bool:
    """Spreadsheets quote the cells of a TSV; in one that a script wrote, quotes are text."""
    start = file.tell()
    try:
        collections.deque(_blocks(file, path, layout), maxlen=0)
    except StrayQuote:
        return False
    finally:
        file.seek(start)
    return True


def _find_header(file: IO[str], path: str, options: SourceOptions) -> tuple[Layout, Columns]:
    """Reads up to the first line that names the columns, past any title above it."""
    likeliest, complaint = (False, 0), UserError(f"{path} is empty")
    for line in range(1, HEADER_WITHIN + 1):
        text = file.readline(csv.field_size_limit())
        if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
        for delimiter in DELIMITERS:
            header = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            try:
                layout = Layout(header, line, delimiter, spaced=f"{delimiter} " in text)
                return layout, find_columns(header, options, path)
            except UserError as error:
                # Complain about the first line that looks most like a header.
                likeness = (any(map(is_usual, header)), min(sum(map(bool, header)), 2))
                if likeness > likeliest:
                    likeliest, complaint = likeness, error
    raise complaint


def _blocks(file: IO[str], path: str, layout: Layout) -> Iterator[tuple[int, str]]:
    """Whole rows, many at a time, with their first line's number.

    Checks the quoting, because after a stray quote parsers silently swallow the following rows.
    """
    inside = f"[^{layout.delimiter}\\n]"
    opened = '"(?:[^"]++|"")*+'
    sound = re.compile(f'(?:[^"]++|(?<={inside})"|{opened}" *+(?!{inside}))*+')
    line, block = layout.line + 1, ""
    while (more := file.read(BLOCK) + file.readline()) or block:
        block += more
        match = sound.match(block) if layout.quoted else None
        rest = block[match.end() :] if match else ""
        if not rest:
            yield line, block
            line, block = line + block.count("\n"), ""
        elif not (more and re.fullmatch(opened, rest) and len(rest) < 4 * BLOCK):
            line += block.count("\n") - rest.count("\n")
            raise StrayQuote(
                f"{path}, line {line}: a cell opens a quote that does not close at the cell's "
                'end: put the whole cell in quotes, and double those inside ("")'
            )


def _parse_regular(block: str, layout: Layout, schema: pa.Schema) -> pa.Table | None:
    """Arrow is fast, but takes neither rows of uneven length nor spaces before a quote."""
    if layout.spaced and f'{layout.delimiter} "' in block:
        return None
    encoded, names = block.encode(), list(map(str, range(len(layout.header))))
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(encoded),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(encoded), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quoted and '"',
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names),
        )
    except pa.ArrowInvalid:
        return None


def _irregular_rows(block: str, layout: Layout, path: str, first_line: int) -> Iterator[list[str]]:
    """Pads short rows. A long one is an error: its caption would silently be cut short."""
    width = len(layout.header)
    rows = csv.reader(
        io.StringIO(block),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    try:
        for row in rows:
            if "".join(row[width:]).strip():
                raise csv.Error(
                    f"{len(row)} cells under a header of {width}: "
                    f"put quotes around cells that contain {layout.delimiter!r}"
                )
            yield row + [""] * (width - len(row))
    except csv.Error as error:
        raise UserError(f"{path}, line {first_line + rows.line_num - 1}: {error}") from None
