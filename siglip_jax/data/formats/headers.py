"""What the first lines of a CSV or TSV tell: its delimiter, its header if any, and its columns."""

import contextlib
import csv
import itertools
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import chunks
from siglip_jax.data.formats.columns import (
    PICTURE_ENDING,
    Positions,
    find_positions,
    is_usual,
    names_picture,
)
from siglip_jax.data.formats.headerless import infer_positions
from siglip_jax.errors import UserError

DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # lines
SAMPLE_LINES, SAMPLE_CHARACTERS = 200, 1 << 20
MOST_COLUMNS = 20_000

# The module's own limit would refuse a long caption in some rows and not in others.
csv.field_size_limit(max(csv.field_size_limit(), chunks.LONGEST_LINE))


class Layout(NamedTuple):
    header: list[str] | None
    start: int  # the lines above the first row
    delimiter: str
    spaced: bool  # typed as `a.jpg, "a caption"`
    width: int
    positions: Positions
    suffixed: bool  # whether the paths end in `.jpg` or the like


def find_layout(file: IO[str], path: str, options: SourceOptions) -> Layout:
    """Looks for a line that names the columns, past any title; failing that, for rows."""
    lines = _first_lines(file, path)
    readings = [_Reading(lines, delimiter, path, options) for delimiter in DELIMITERS]
    # A line that names a picture is a row, whatever words it holds. A title may do so once.
    rows = sorted({line for reading in readings for line in reading.pictured})
    for line, reading in itertools.product(
        range(min(HEADER_WITHIN, len(lines), *rows[1:])), readings
    ):
        if line not in rows:
            with contextlib.suppress(UserError):
                return reading.under_header(line, numbers=False)
    _refuse_many_columns(lines[: rows[0]] if rows else lines, path)
    if not rows:
        _refuse_what_is_no_table(lines, path)
    reading = max(readings, key=_Reading.fit)
    return reading.with_pictures() if rows else reading.without_pictures()


class _Reading:
    """The first lines, split at one of the delimiters."""

    def __init__(self, lines: list[str], delimiter: str, path: str, options: SourceOptions):
        self.lines, self.delimiter, self.path, self.options = lines, delimiter, path, options
        self.rows = [_cells(line, delimiter) for line in lines]
        self.split = [n for n, row in enumerate(self.rows) if len(row) > 1]
        self.pictured = [n for n in self.split if any(map(names_picture, self.rows[n]))]
        # The lines that may be a header: a title rarely fills two cells.
        above = range(min([len(lines), *self.pictured[:1]]))
        self.heads = [n for n in above if sum(bool(cell.strip()) for cell in self.rows[n]) > 1]

    def fit(self) -> tuple[int, int, int]:
        """The rarer delimiter wins a tie, since captions are full of commas."""
        return len(self.pictured), len(self.split), ",;|\t".index(self.delimiter)

    def with_pictures(self) -> Layout:
        first = self.pictured[0]
        if (header := self._usual_header()) is not None:
            return self.under_header(header)
        paths = [line for line in self.heads if any(map(_is_path, self.rows[line]))]
        if unusual := [line for line in self.heads if line < min([first, *paths])]:
            return self.under_header(unusual[-1])
        opened = [line for line in range(first) if self.lines[line].count('"') % 2]
        return self.without_header(min([first, *paths, *opened]))

    def without_pictures(self) -> Layout:
        """Without suffixes, a row looks like a header with unusual names. The options tell."""
        if (header := self._usual_header()) is not None:
            return self.under_header(header)
        if not self.heads:
            return self.under_header(next(n for n, line in enumerate(self.lines) if line.strip()))
        if (self.options.image_column or "").isdecimal():
            return self.without_header(self.heads[0])
        try:
            return self.under_header(self.heads[0])
        except UserError as error:
            raise UserError(f"{error} (to numbers, from 1, if the table has no header)") from None

    def under_header(self, line: int, *, numbers: bool = True) -> Layout:
        header, spaced = self.rows[line], f"{self.delimiter} " in self.lines[line]
        positions = find_positions(header, self.options, self.path, numbers=numbers)
        suffixed = self._is_suffixed(line + 1, positions.image)
        return Layout(header, line + 1, self.delimiter, spaced, len(header), positions, suffixed)

    def without_header(self, start: int) -> Layout:
        sample = [line for line in self.pictured or self.split if line >= start]
        whole = [line for line in sample if self.lines[line].count('"') % 2 == 0]
        rows = [self.rows[line] for line in whole or sample]
        # Longer rows are refused later: they may hold a caption with an unquoted delimiter.
        width = min(map(len, rows))
        cut = [line for line in whole if _has_prose_delimiter(self.lines[line], self.delimiter)]
        if width > 2 and 2 * len(cut) > len(whole):
            raise UserError(
                f"{self.path}, line {cut[0] + 1}: a caption seems to go on after a "
                f"{self.delimiter!r}: put quotes around cells that contain one or, if it does "
                "part two columns, add a header"
            )
        positions = infer_positions([row[:width] for row in rows], self.options, self.path)
        spaced = self.lines[start].partition(self.delimiter)[2].startswith(" ")
        suffixed = self._is_suffixed(start, positions.image)
        return Layout(None, start, self.delimiter, spaced, width, positions, suffixed)

    def _is_suffixed(self, start: int, column: int) -> bool:
        return any(names_picture(row[column]) for row in self.rows[start:] if column < len(row))

    def _usual_header(self) -> int | None:
        """The first line with a usual name, unless that is a class such as "photo" in a row."""
        for line in self.heads:
            if line >= HEADER_WITHIN or any(map(_is_path, self.rows[line])):
                break
            below = {cell for row in self.rows[line + 1 :] for cell in row}
            if any(is_usual(cell) and cell not in below for cell in self.rows[line]):
                return line
        return None


def _first_lines(file: IO[str], path: str) -> list[str]:
    lines: list[str] = []
    size, half = 0, SAMPLE_CHARACTERS // 2
    while len(lines) < SAMPLE_LINES and size < SAMPLE_CHARACTERS:
        if not (line := chunks.read_line(file, path)):
            break
        if "\0" in line[:2]:  # UTF-16 without a byte-order mark is valid UTF-8
            raise UnicodeError
        lines.append(line if len(line) <= SAMPLE_CHARACTERS else line[:half] + line[-half:])
        size += len(line)
    return lines


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return cells if len(cells) <= MOST_COLUMNS else []


def _has_prose_delimiter(line: str, delimiter: str) -> bool:
    """In `a.jpg,a cat, asleep`, the space shows that the two commas are not of one kind."""
    cells = re.sub('"[^"]*"', "quoted", line).split(delimiter)[1:]
    return delimiter in ",;" and len({cell[0] == " " for cell in cells if cell.strip()}) > 1


def _is_path(cell: str) -> bool:
    """Such as `scans/0017`, but not a date."""
    return bool(re.fullmatch(r"[^\s\d]\S*[/\\]\S*\d\S*", cell[:200]))


def _refuse_many_columns(lines: Sequence[str], path: str) -> None:
    if any(line.count(delimiter) >= MOST_COLUMNS for line in lines for delimiter in DELIMITERS):
        raise UserError(
            f"{path} has more than {MOST_COLUMNS:,} columns, which is the limit: "
            "save those of the pictures and the captions as a table of their own"
        )


def _refuse_what_is_no_table(lines: Sequence[str], path: str) -> None:
    filled = [line for line in lines if line.strip()]
    if not filled:
        extent = f" in its first {SAMPLE_LINES} lines" if len(lines) == SAMPLE_LINES else ""
        raise UserError(f"{path} is empty{extent}")
    if all(re.search(rf"{PICTURE_ENDING}( |$)", line) for line in filled):
        raise UserError(
            f"{path} has one column, as in {filled[0].strip()!r:.60}: put a tab between each "
            "picture and its caption or label; for pictures alone, name their folder"
        )
