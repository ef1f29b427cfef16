"""JSON's values as the columns of text that a table is made of."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from siglip_jax.errors import UserError


def as_table(source: str, **columns: Sequence[Any]) -> pa.Table:
    """Of the columns that a `Table` takes. A number is text like any other."""
    readers = {"image": _paths, "text": _texts, "negative": _texts, "split": _splits}
    return pa.table({role: readers[role](cells, source) for role, cells in columns.items()})


def _splits(cells: Sequence[Any], source: str) -> pa.Array:
    return _paths([cell if isinstance(cell, str) else None for cell in cells], source)


def _paths(cells: Sequence[Any], source: str) -> pa.Array:
    def path(cell: Any) -> str | None:
        if isinstance(cell, list) and len(cell) <= 1:
            cell = cell[0] if cell else None
        if isinstance(cell, dict) and "path" in cell:  # as Hugging Face's `datasets` saves it
            cell = cell["path"]
        return _text(cell, source, "a picture must be one path")

    try:
        return pa.array(cells, pa.string())
    except (pa.ArrowException, UnicodeError):
        return pa.array(map(path, cells), pa.string())


def _texts(cells: Sequence[Any], source: str) -> pa.Array:
    def text(cell: Any) -> str | None:
        return _text(cell, source, "a caption or label must be a text, or a list of texts")

    kinds = set(map(type, cells)) - {type(None)}
    try:
        if kinds <= {str} or kinds == {list}:
            return pa.array(cells, pa.list_(pa.string()) if list in kinds else pa.string())
    except (pa.ArrowException, UnicodeError):
        pass
    if list not in kinds:
        return pa.array(map(text, cells), pa.string())
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    return pa.array([list(map(text, cell)) for cell in lists], pa.list_(pa.string()))


def _text(cell: Any, source: str, rule: str) -> str | None:
    if isinstance(cell, list | dict):
        raise UserError(f"{source}: {rule}, not {cell!r:.100}")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):  # NaN is pandas' null
        return None
    if isinstance(cell, str):
        return cell.encode(errors="replace").decode()  # half an emoji, of a text cut short
    return str(cell).lower().removesuffix(".0")  # as Arrow spells it
