"""Tables are read a chunk at a time, so that their size does not matter."""

from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import pyarrow as pa

from siglip_jax.data.formats.columns import Columns, Positions
from siglip_jax.errors import UserError

BLOCK = 1 << 22  # characters parsed at a time
LONGEST_LINE = 100_000_000  # characters


class Chunk(NamedTuple):
    table: pa.Table  # as `Table` takes it
    columns: Columns
    layout: str = ""  # in words, if the columns' names do not tell it
    left_out: Mapping[str, int] = {}  # how many rows are no pairs, for each reason


def by_role(columns: Columns | Positions) -> dict[str, Any]:
    """The columns that a source has, under the names that they get in a chunk."""
    roles = ("image", "text", "negative", "split")
    return {role: column for role in roles if (column := getattr(columns, role)) is not None}


def read_line(file: IO[str], path: str) -> str:
    line = file.readline(LONGEST_LINE + 1)
    if len(line) > LONGEST_LINE:
        raise UserError(f"{path} has a line longer than the limit of {LONGEST_LINE:,} characters")
    return line


def read_block(file: IO[str], path: str) -> str:
    """Many whole lines."""
    return file.read(BLOCK) + read_line(file, path)
