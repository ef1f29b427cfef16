"""Reading and writing a checkpoint's files, with errors that name the file."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import tokenizers
from etils import epath

from siglip_jax.errors import UserError


@contextlib.contextmanager
def parsing(path: epath.PathLike) -> Iterator[None]:
    """Blame `path` for what goes wrong inside. The Rust parsers raise a bare `Exception`."""
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing; the model is incomplete without it") from error
    except Exception as error:
        raise UserError(f"{path} is damaged ({error!r}); copy or download it again") from error


def check_version(path: epath.Path, stored: dict[str, Any], newest: int) -> None:
    if stored["format_version"] > newest:
        raise UserError(
            f"{path} has format version {stored['format_version']}, and this siglip_jax reads "
            f"up to {newest}; upgrade it"
        )


def read_json(path: epath.Path) -> dict[str, Any]:
    with parsing(path):
        return dict(json.loads(path.read_bytes()))


def read_tokenizer_json(path: epath.Path) -> tokenizers.Tokenizer:
    with parsing(path):
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())


def write_json(path: epath.Path, value: dict[str, Any]) -> None:
    replace_file(path, (json.dumps(value, indent=2) + "\n").encode())


def replace_file(path: epath.Path, content: bytes) -> None:
    """Leaves the old content or the new, wherever the process is killed and whoever else writes."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def new_folder(path: epath.PathLike) -> Iterator[epath.Path]:
    """A local folder to fill. It becomes `path`, which must be new or empty, only on success."""
    path = epath.Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists; choose a new or empty folder")
    if is_remote(path):
        with tempfile.TemporaryDirectory() as staging:
            yield epath.Path(staging)
            for file in epath.Path(staging).iterdir():
                file.copy(path / file.name)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as staging:
        filled = epath.Path(staging) / path.name  # unlike `staging`, it has the usual permissions
        filled.mkdir()
        yield filled
        os.replace(filled, path)
