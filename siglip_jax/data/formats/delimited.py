"""CSV and TSV as people save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.csv

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.columns import Columns, find_columns
from siglip_jax.data.formats.files import open_text
from siglip_jax.errors import UserError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # lines
BLOCK = 1 << 22  # characters parsed at a time


class StrayQuote(UserError):
    """A cell starts with a quotation mark, but is not a quoted cell."""


def read_delimited(path: str, options: SourceOptions) -> tuple[pa.Table, Columns]:
    """The image and text columns, in that order."""
    try:
        return _read(path, options, quoted=True)
    except StrayQuote:
        # Spreadsheets quote the cells of a TSV; in one that a script wrote, quotes are text.
        return _read(path, options, quoted=False)


def _read(path: str, options: SourceOptions, quoted: bool) -> tuple[pa.Table, Columns]:
    with open_text(path, options.encoding) as file:
        line, delimiter, header, columns = _find_header(file, path, options)
        quoted = quoted or delimiter != "\t"
        wanted = [header.index(columns.image), header.index(columns.text)]
        schema = pa.schema({str(column): pa.string() for column in wanted})
        tables = [schema.empty_table()]
        for first_line, block in _blocks(file, path, line + 1, delimiter, quoted):
            try:
                tables.append(_parse(block, delimiter, quoted, len(header), schema))
            except pa.ArrowInvalid:  # Arrow refuses rows of another length than the header's
                rows = _ragged_rows(block, delimiter, quoted, len(header), path, first_line)
                cells = [{str(column): row[column] for column in wanted} for row in rows]
                tables.append(pa.Table.from_pylist(cells, schema))
    return pa.concat_tables(tables), columns


def _find_header(
    file: IO[str], path: str, options: SourceOptions
) -> tuple[int, str, list[str], Columns]:
    """Reads up to the first line that names the columns, past any title above it."""
    widest = (0, UserError(f"{path} is empty"))
    for line in range(1, HEADER_WITHIN + 1):
        text = file.readline(csv.field_size_limit())
        if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
        for delimiter in DELIMITERS:
            header = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            try:
                return line, delimiter, header, find_columns(header, options, path)
            except UserError as error:
                # Rows with commas in their captions can look wider than the header above them.
                width = min(sum(map(bool, header)), 2)
                if width > widest[0]:
                    widest = (width, error)
    raise widest[1]


def _blocks(
    file: IO[str], path: str, line: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, str]]:
    """Whole rows, many at a time, with their first line's number.

    Checks the quoting, because after a stray quote parsers silently swallow the following rows.
    """
    inside = f"[^{delimiter}\\n]"
    opened = '"(?:[^"]++|"")*+'
    sound = re.compile(f'(?:[^"]++|(?<={inside})"|{opened}" *+(?!{inside}))*+')
    block = ""
    while (more := file.read(BLOCK) + file.readline()) or block:
        block += more
        end = sound.match(block).end() if quoted else len(block)  # type: ignore[union-attr]
        if end == len(block):
            yield line, block
            line, block = line + block.count("\n"), ""
        elif not (more and re.fullmatch(opened, block[end:]) and len(block) - end < 2 * BLOCK):
            line += block.count("\n", 0, end)
            raise StrayQuote(
                f"{path}, line {line}: a cell opens a quote that does not close at the cell's "
                'end: put the whole cell in quotes, and double those inside ("")'
            )


def _parse(block: str, delimiter: str, quoted: bool, width: int, schema: pa.Schema) -> pa.Table:
    encoded = block.encode()
    return pyarrow.csv.read_csv(
        pa.BufferReader(encoded),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), block_size=len(encoded), use_threads=False
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char=quoted and '"', newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names),
    )


def _ragged_rows(
    block: str, delimiter: str, quoted: bool, width: int, path: str, first_line: int
) -> Iterator[list[str]]:
    """Pads short rows. A long one is an error: its caption would silently be cut short."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(io.StringIO(block), delimiter=delimiter, quoting=quoting)
    try:
        for row in rows:
            if "".join(row[width:]).strip():
                raise csv.Error(
                    f"{len(row)} cells under a header of {width}: "
                    f"put quotes around cells that contain {delimiter!r}"
                )
            yield row + [""] * (width - len(row))
    except csv.Error as error:
        raise UserError(f"{path}, line {first_line + rows.line_num - 1}: {error}") from None
