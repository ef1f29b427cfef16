"""A column that names each row's split. A table is whole unless a split is asked for."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from siglip_jax.data.formats.split_names import ALL, choose_split, role
from siglip_jax.data.formats.tables import Table

MOST_SPLITS = 50  # A column with more different values holds something else.


def select_split(table: Table, split: str | None) -> None:
    """Tells `table` its splits, and leaves it with the rows of `split`, if that names one."""
    cells, table.split_cells = table.split_cells, []
    rows = _rows_of_splits(cells)
    table.splits = tuple(rows)
    if not rows:
        return
    if split in (None, ALL):
        table.split = split
        table.layout += "" if split else f"; all rows, of the splits {', '.join(rows)}"
    else:
        table.split = choose_split(table.name, split, table.splits)[0]
        # A competition's test rows have no labels.
        scorable = [n for n in rows if n == table.split or table.has_texts(rows[n])]
        table.test_split = choose_split(table.name, table.split, scorable)[1]
        if unplaced := table.size - sum(map(np.count_nonzero, rows.values())):
            table.ignored += (f"rows without a split ({unplaced:,})",)
        table.keep(rows[table.split])
        table.name += f":{table.split}"


def _rows_of_splits(cells: Sequence[pa.Array]) -> dict[str, np.ndarray]:
    """Nothing, unless most of the filled cells are words such as `train` and `test`."""
    if not any(pa.types.is_string(chunk.type) for chunk in cells):
        return {}
    column = pa.chunked_array(
        chunk if pa.types.is_string(chunk.type) else pa.nulls(len(chunk), pa.string())
        for chunk in cells
    ).fill_null("")
    values = pc.unique(column)
    if len(values) > MOST_SPLITS:
        return {}
    value_of_row = pc.index_in(column, values).to_numpy()
    rows: dict[str, np.ndarray] = {}
    for number, value in enumerate(values.to_pylist()):
        if name := re.sub(r"[^\w-]", "_", value.strip()[:60]):
            name = next((known for known in rows if known.lower() == name.lower()), name)
            rows[name] = rows.get(name, False) | (value_of_row == number)
    balance = sum(np.count_nonzero(mask) * (1 if role(name) else -1) for name, mask in rows.items())
    return dict(sorted(rows.items())) if balance > 0 else {}
