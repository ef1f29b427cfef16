"""Which quotation marks of a CSV or TSV enclose a cell, and which are text.

After a stray quote, parsers silently swallow the following rows, so they are checked first.
"""

import collections
import csv
import io
import re
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from siglip_jax.data.formats import chunks
from siglip_jax.data.formats.columns import PICTURE_ENDING
from siglip_jax.data.formats.headers import Layout
from siglip_jax.errors import UserError

LONGEST_CELL = 16_000_000  # characters, in a quoted cell of several lines
OPENED = '"(?:[^"]++|"")*+'  # a quoted cell, without its last quote


class StrayQuote(UserError):
    """A cell starts with a quotation mark, but is not a quoted cell."""


def blocks(file: IO[str], path: str, layout: Layout, *, quoted: bool) -> Iterator[tuple[int, str]]:
    """Whole rows from the first on, many at a time, with their first line's number."""
    file.seek(0)
    for _ in range(layout.start):
        file.readline()
    grammar = _Grammar(layout)
    line, block = layout.start + 1, ""
    while (more := chunks.read_block(file, path)) or block:
        block += more
        rest = grammar.unsound_rest(block) if quoted and '"' in block else ""
        if not rest:
            yield line, block
            line, block = line + block.count("\n"), ""
            continue
        number = line + block.count("\n") - rest.count("\n")
        at = f"{path}, line {number}"
        if not (more and re.fullmatch(OPENED, rest)):
            raise StrayQuote(f"{at}: {grammar.fault(rest)}")
        if len(rest) > LONGEST_CELL:
            raise StrayQuote(
                f"{at}: a cell opens a quote that does not close within the limit of "
                f"{LONGEST_CELL:,} characters"
            )


def is_quoted(file: IO[str], path: str, layout: Layout) -> bool:
    """Commas cannot do without quoting. Between tabs or bars, scripts write quotes as text."""
    if layout.delimiter not in "\t|":
        return True
    signs, found = _signs(layout), set[str]()
    try:
        for _, block in blocks(file, path, layout, quoted=True):
            if "escape" not in found:
                looked_for = (signs.keys() if '"' in block else {"bare"}) - found
                found |= {name for name in looked_for if _find(signs[name], block) >= 0}
    except StrayQuote as stray:
        _refuse_cells_of_several_lines(file, path, layout, stray)
        return False
    if found & {"escape", "quoted path"}:
        return True
    return not ("inner quote" in found or found >= {"needless", "bare"})


class _Grammar:
    """Quoting is sound if each quote closes at its cell's end, and takes in no other row."""

    def __init__(self, layout: Layout):
        self.layout, d = layout, re.escape(layout.delimiter)
        inside, image = f"[^{d}\\n]", layout.positions.image
        if layout.suffixed:
            picture = f'[^{d}\\n"]*{PICTURE_ENDING}'
        elif layout.delimiter == "\t":
            picture = f'[^{d}\\n"]++'
        else:
            picture = f' *+[^{d}\\s"\\d/]*+[\\d/][^{d}\\s"]*+'
        before, after = ("\\n", d) if image == 0 else (d, f"[{d}\\n]")
        pictureless = f'"(?:[^"{before}]++|""|{before}(?!{picture} *+{after}))*+"'
        end = f" *+(?!{inside})"
        # Two forms of a cell on one line, since the first is much quicker but needs a short one.
        forms = ['(?:"(?=.{0,500}")[^"]*+")++', '(?:"[^"\\n]*+")++', pictureless]
        cell = f"(?:{'|'.join(forms)}){end}"
        if layout.spaced:  # cell by cell, which is slower
            self.sound = re.compile(f'(?:[{d}\\n] *+(?:{cell}|(?!"){inside}*+))*+(?:[{d}\\n] *+)?')
        else:
            self.sound = re.compile(f'(?:[^"]++|(?<={inside})"|{cell})*+')
        self.closed = re.compile(f'{OPENED}"{end}')
        cells = f"(?:{inside}*+{d})"
        self.whole_row = re.compile(
            f"\\n(?={cells}{{{layout.width - 1}}}){cells}{{{image}}}{picture}{end}"
        )

    def unsound_rest(self, block: str) -> str:
        """From the first stray quote on. A caption of several lines must not hold what looks like
        another row's picture; a column that is not used may, short of a whole row."""
        text, start, column = f"\n{block}", 0, 0
        while True:
            sound = self.sound.match(text, start)
            end = sound.end() if sound else start
            if not (cell := self.closed.match(text, end)):
                return text[end:]
            column = self._column_after(text[start:end], column)
            lines = text[end : text.find("\n", cell.end()) + 1 or None]
            if column in self.layout.positions[:2] or self.whole_row.search(lines):
                return text[end:]
            start = cell.end()

    def fault(self, rest: str) -> str:
        advice = 'put the whole cell in quotes, and double those inside ("")'
        if not self.closed.match(rest):
            return f"a cell opens a quote that does not close at the cell's end: {advice}"
        return (
            "a cell opens a quote that would take in lines which look like rows: if they are one "
            f"cell, join them into one line; if the quote is text, {advice}"
        )

    def _column_after(self, text: str, column: int) -> int:
        """Where `text` ends, if it begins in `column`."""
        delimiter = self.layout.delimiter
        lines = io.StringIO(f"{delimiter * column}{text}.")
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=self.layout.spaced)
        return len(collections.deque(rows, maxlen=1)[0]) - 1


def _signs(layout: Layout) -> dict[str, str]:
    """A program that quotes does so for every caption, or for just those that need it."""
    d, spaces = re.escape(layout.delimiter), " *" if layout.spaced else ""
    image, text = ("^" + f"[^{d}\\n]*{d}" * n + spaces for n in layout.positions[:2])
    return {
        "escape": f'(^|{d}){spaces}"[^"{d}\\n]*(""|{d}|\\n)',
        "quoted path": f'{image}"',
        # Excel also quotes a cell for a comma or a semicolon.
        "needless": f'{text}"[^",;{d}\\n]+"',
        # Numbers, NA, NaN and NULL are never quoted, so it takes a letter that they lack.
        "bare": f'{text} *([^"\\s{d}][^{d}\\n]*)?[^\\PLNAULnaul]',
        "inner quote": f'{text} *[^"\\s{d}][^{d}\\n]*"',
    }


def _refuse_cells_of_several_lines(
    file: IO[str], path: str, layout: Layout, stray: StrayQuote
) -> None:
    """With quotes as text, they would be cut at their first line's end."""
    d = re.escape(layout.delimiter)
    several_lines = f'(^|{d})"([^"{d}\\n]|"")*\\n([^"{d}]|"")*"({d}|$)'
    before = ""  # such a cell may have begun in the last block
    for line, block in blocks(file, path, layout, quoted=False):
        if (start := _find(several_lines, text := before + block)) >= 0:
            line += text.encode().count(b"\n", 0, start) - before.count("\n")
            raise UserError(f"{stray}. Quotes are not just text here: see line {line}") from None
        before = block[block.rfind("\n", 0, -100_000) + 1 :]


def _find(pattern: str, block: str) -> int:
    """The offset in bytes, or -1. Arrow's expressions are many times faster than Python's."""
    return pc.find_substring_regex(pa.scalar(block), f"(?m){pattern}").as_py()
