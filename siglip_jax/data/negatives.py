"""Hard negatives: captions that look right for a picture and are wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from siglip_jax.data.formats.columns import listed
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError


class Negatives(NamedTuple):
    """`k` for each of a batch's `n` pictures."""

    tokens: np.ndarray  # int32 [n, k, length]
    ids: np.ndarray  # uint64 [n, k]: equal for the same tokens, as a batch's `text_ids` are
    valid: np.ndarray  # bool [n, k]: False where a cell has too few, and in a row of padding


def draw_negatives(cell: Sequence[str], count: int, uniform: float) -> list[str]:
    """Up to `count` different ones, chosen by a number in [0, 1) alike in every Python."""
    seed = int(uniform * 2**53)
    return sorted(set(cell), key=lambda text: xxhash.xxh3_64_digest(text.encode(), seed))[:count]


def require_negatives(sources: Sequence[Source], column: str | None) -> None:
    """If a `column` is named, one of the sources must have it."""
    if not column or any(source.has_negatives() for source in sources):
        return
    names = list({name: 0 for source in sources for name in source.column_names})
    fault = f"found {listed(names)}" if names and column not in names else "no record has any"
    if not any(source.options.negative_column for source in sources):
        fault = "the source was opened without it"
    where = " + ".join(source.name for source in sources)
    raise UserError(f"{where}: negative_column is {column!r}, but {fault}")
