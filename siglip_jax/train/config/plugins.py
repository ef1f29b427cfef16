"""What a config can name: our own terms and hooks by name, and anyone's by import path."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

from siglip_jax.errors import UserError, require


def find(entry: Any, key: str, package: ModuleType) -> tuple[Any, dict[str, Any]]:
    """What `entry` stands for, and its options. `key` holds the name in a mapping."""
    options = dict(entry) if isinstance(entry, Mapping) else {key: entry}
    require(key in options, f"{entry!r:.200} needs a `{key}:` that names it")
    if not isinstance(name := options.pop(key), str):
        return name, options
    if "." in name or ":" in name:
        return imported(name), options
    own = {k.lower(): kind for k, kind in vars(package).items() if isinstance(kind, type)}
    if name not in own:
        raise UserError(f"there is no {key} {name!r}; give your own as module:name or file.py:name")
    return own[name], options


def construct(kind: type, options: dict[str, Any]) -> Any:
    try:
        signature = inspect.signature(kind)
        signature.bind(**options)
    except TypeError as error:
        raise UserError(f"{kind.__name__}: {error}") from None
    for name, parameter in signature.parameters.items():
        if isinstance(options.get(name), str) and "float" in str(parameter.annotation):
            with contextlib.suppress(ValueError):  # YAML reads 3e-4 as text.
                options = options | {name: float(options[name])}
        elif isinstance(options.get(name), str) and "Callable" in str(parameter.annotation):
            options = options | {name: imported(options[name])}
    return kind(**options)


def described(value: Any) -> Any:
    """As plain data that is the same in every process, for a run folder to record and compare."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if isinstance(value, functools.partial):
        return described([value.func, *value.args, value.keywords])
    if isinstance(value, type):  # Its module may be `__main__` in one launch only.
        return value.__qualname__
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return xxhash.xxh3_64_hexdigest(array.tobytes()) if array.ndim else array.item()
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if held := _constants(value):  # As a hash, since they may include a password.
        return f"{name} {xxhash.xxh32_hexdigest(repr(held).encode())}"
    return name


def _constants(value: Any) -> list[Any]:
    """The numbers and strings that a function closes over or defaults to, or an object holds."""
    held = list(getattr(value := inspect.unwrap(value), "__dict__", {}).values())
    if inspect.isfunction(value):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Its variable is not assigned yet.
                held.append(cell.cell_contents)
    return [described(item) for item in held if np.isscalar(item) or isinstance(item, np.ndarray)]


def described_term(term: Any) -> Any:
    if not dataclasses.is_dataclass(term) or isinstance(term, type):
        return described(term)
    fixed = {field.name for field in dataclasses.fields(term) if not field.init}
    return described({"term": type(term)} | {k: v for k, v in vars(term).items() if k not in fixed})


def described_hook(hook: Any) -> Any:
    """Two lambdas are told apart by their lines."""
    if getattr(hook, "__name__", "") == "<lambda>":
        return f"{described(hook)}, line {hook.__code__.co_firstlineno}"
    return described(hook)


def imported(path: str) -> Any:
    """`module:name` or `file.py:name`."""
    file, _, name = path.rpartition(":")
    if os.getcwd() not in sys.path:  # as `python -m` has it, but not an installed command
        sys.path.append(os.getcwd())
    try:
        if file.endswith(".py"):
            return functools.reduce(getattr, name.split("."), _run_file(os.path.abspath(file)))
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError, FileNotFoundError) as error:
        raise UserError(f"cannot import {path}: {error}") from error


@functools.cache
def _run_file(path: str) -> ModuleType:
    name = f"siglip_jax_plugin_{xxhash.xxh3_64_hexdigest(os.fsencode(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look it up.
    if os.path.dirname(path) not in sys.path:  # for the files beside it, as a script has it
        sys.path.append(os.path.dirname(path))
    spec.loader.exec_module(module)
    return module
