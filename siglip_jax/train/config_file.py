"""Configs as text: YAML files, `--key value` overrides, and the copy that a run folder keeps."""

import dataclasses
import difflib
import os
import pathlib
import re
import typing
from collections.abc import Mapping
from typing import Any

import draccus
import yaml

from siglip_jax.documents import DEEPEST, LONGEST_YAML, parse_yaml
from siglip_jax.errors import UserError
from siglip_jax.shipped import CONFIGS, names_in
from siglip_jax.storage import Path, PathLike
from siglip_jax.train.config.loss import LossConfig
from siglip_jax.train.config.schema import TrainConfig

# Dotted keys and their values, such as {"optimizer.learning_rate": 0.001}.
Settings = dict[str, Any]


def _key_types(section: type, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(section).items():
        nested = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        types |= _key_types(hint, f"{prefix}{name}.") if nested else {prefix + name: hint}
    return types


KEY_TYPES = _key_types(TrainConfig)


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """A YAML file or a shipped config, with `overrides`: dotted keys, to values or to text."""
    changes = {key: _from_command_line(key, value) for key, value in (overrides or {}).items()}
    return from_settings(_overlay(_read_settings(find_config(name)), changes))


def from_settings(settings: Settings) -> TrainConfig:
    if unknown := [key for key in settings if key not in KEY_TYPES]:
        key = unknown[0]
        raise UserError(f"unknown config key {key!r}; did you mean {_nearest(key)!r}?")
    values = {key: _decode(key, KEY_TYPES[key], value) for key, value in settings.items()}
    return _build(TrainConfig, values)


def as_settings(config: TrainConfig) -> Settings:
    return flatten(dataclasses.asdict(config))


def find_config(
    name: PathLike, beside: Path | None = None, shipped: pathlib.Path = CONFIGS
) -> Path:
    """A file, which another may name relative to itself, or else a shipped config."""
    file = beside.parent / name if beside else Path(name)
    for path in file, Path(shipped / f"{name}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    names = ", ".join(names_in(shipped))
    raise UserError(f"{name} is neither a file nor a shipped config ({names})")


def read_yaml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:  # which may be a dataset, named by mistake
        document = parse_yaml(file.read(LONGEST_YAML + 1), str(path)) or {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return document


def to_yaml(config: TrainConfig) -> str:
    """Without what plays no part in the run."""
    document = {k: v for k, v in dataclasses.asdict(config).items() if k not in config.from_python}
    if config.objective:
        defaults = vars(LossConfig())
        document["loss"] = {k: v for k, v in document["loss"].items() if v != defaults[k]}
    if not config.from_python:
        del document["from_python"]
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def flatten(document: Mapping[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for name, value in document.items():
        key = f"{prefix}{name}"
        is_section = any(known.startswith(f"{key}.") for known in KEY_TYPES)
        if key not in KEY_TYPES and isinstance(value, dict) and value:
            settings |= flatten(value, f"{key}.")
        elif value or not is_section:
            settings[key] = value
    return settings


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _read_settings(path: Path, extended_by: tuple[Path, ...] = ()) -> Settings:
    """The keys that a file sets, on top of those of the config that it `extends`."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself")
    if len(extended_by) > DEEPEST:
        raise UserError(f"{extended_by[0]} extends more than {DEEPEST} files, which is the limit")
    document = read_yaml(path)
    if (base := document.pop("extends", None)) is None:
        return flatten(document)
    inherited = _read_settings(find_config(str(base), path), (*extended_by, path.resolve()))
    return _overlay(inherited, flatten(document))


def _overlay(base: Settings, changes: Settings) -> Settings:
    length_by_epochs = {"steps": None} if changes.get("epochs") else {}
    return base | length_by_epochs | changes


def _from_command_line(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    hint = KEY_TYPES.get(key)
    is_one_item = _is_list(hint) and not re.match(r"\s*(\[|\{\s*\w+\s*:)", value)
    is_text = hint in (str, str | None) or is_one_item
    return value if is_text and value != "null" else parse_yaml(value, f"--{key}")


def _decode(key: str, hint: Any, value: Any) -> Any:
    """From a value as YAML or Python gives it to the type that its key has."""
    allowed = typing.get_args(hint) or (hint,)
    if value is None and type(None) in allowed:
        return None
    if hint == tuple[Any, ...]:
        return tuple(as_list(value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    items = as_list(value) if _is_list(hint) else value.values() if isinstance(value, dict) else ()
    # draccus would take null for anything, true for 1, and a list or a mapping for a text.
    fits = value is not None and isinstance(value, bool) == (bool in allowed)
    fits &= _is_list(hint) or not isinstance(value, list | tuple)
    try:
        if fits and not any(item is None or isinstance(item, dict) for item in items):
            return draccus.decode(hint, items if _is_list(hint) else value)
    except (draccus.ParsingError, draccus.utils.DecodingError, AttributeError, TypeError):
        pass
    expected = hint.__name__ if isinstance(hint, type) else str(hint)
    expected = re.sub(r"typing\.|Literal", "", expected).replace("tuple", "list")
    raise UserError(f"{key} must be {expected}, not {value!r:.200}")


def _is_list(hint: Any) -> bool:
    return any(typing.get_origin(option) is tuple for option in (hint, *typing.get_args(hint)))


def _nearest(key: str) -> str:
    if within := [known for known in KEY_TYPES if known.startswith(f"{key}.")]:
        return "data.source" if key == "data" else within[0]

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        last = difflib.SequenceMatcher(None, key.split(".")[-1], known.split(".")[-1]).ratio()
        return whole + last

    return max(KEY_TYPES, key=likeness)


def _build(section: Any, settings: Settings, prefix: str = "") -> Any:
    values = {}
    for name, hint in typing.get_type_hints(section).items():
        if prefix + name not in KEY_TYPES:
            values[name] = _build(hint, settings, f"{prefix}{name}.")
        elif prefix + name in settings:
            values[name] = settings[prefix + name]
    return section(**values)
