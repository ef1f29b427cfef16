"""From a value as YAML or Python gives it to the type that its key has."""

import os
import re
import typing
from typing import Any

import draccus

from siglip_jax.errors import UserError


def is_list(hint: Any) -> bool:
    return any(typing.get_origin(option) is tuple for option in (hint, *typing.get_args(hint)))


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def decode(key: str, hint: Any, value: Any) -> Any:
    allowed = typing.get_args(hint) or (hint,)
    if value is None and type(None) in allowed:
        return None
    if hint == tuple[Any, ...]:
        return tuple(as_list(value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    items = as_list(value) if is_list(hint) else value.values() if isinstance(value, dict) else ()
    # draccus would take null for anything, true for 1, and a list or a mapping for a text.
    fits = value is not None and isinstance(value, bool) == (bool in allowed)
    fits &= is_list(hint) or not isinstance(value, list | tuple)
    try:
        if fits and not any(item is None or isinstance(item, dict) for item in items):
            return draccus.decode(hint, items if is_list(hint) else value)
    except (draccus.ParsingError, draccus.utils.DecodingError, AttributeError, TypeError):
        pass
    expected = (
        hint.__name__ if isinstance(hint, type) else re.sub(r"typing\.|Literal", "", str(hint))
    )
    raise UserError(f"{key} must be {expected.replace('tuple', 'list')}, not {value!r:.200}")
