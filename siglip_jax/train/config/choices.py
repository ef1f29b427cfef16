"""Checking that a setting with a fixed list of values has one of them."""

import dataclasses
import typing
from typing import Any, Literal

from siglip_jax.errors import require


def check_choices(section: Any, prefix: str) -> None:
    """For the `Literal` fields of a dataclass, which Python itself does not enforce."""
    for field in dataclasses.fields(section):
        options = (field.type, *typing.get_args(field.type))
        literals = [option for option in options if typing.get_origin(option) is Literal]
        value = getattr(section, field.name)
        if literals and str not in options and (isinstance(value, str) or field.type in literals):
            choices = typing.get_args(literals[0])
            listed = ", ".join(map(str, choices))
            require(value in choices, f"{prefix}.{field.name} is {value!r}; choose from {listed}")
