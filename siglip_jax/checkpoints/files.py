"""Reading and writing a checkpoint's files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import tokenizers

from siglip_jax.documents import parse_json
from siglip_jax.errors import Outage, UserError, is_mistake
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import replace_file


@contextlib.contextmanager
def parsing(path: PathLike) -> Iterator[None]:
    """Blame `path` for what goes wrong inside. The Rust parsers raise a bare `Exception`."""
    try:
        yield
    except (UserError, Outage, MemoryError, PermissionError):
        raise
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing; the model is incomplete without it") from error
    except Exception as error:
        if getattr(error, "errno", None) and not is_mistake(error):
            raise Outage(f"could not read {path}: {error}") from error
        raise UserError(f"{path} is damaged ({error!r}); copy or download it again") from error


def check_version(path: Path, stored: dict[str, Any], newest: int) -> None:
    if stored["format_version"] > newest:
        raise UserError(
            f"{path} has format version {stored['format_version']}, and this siglip_jax reads "
            f"up to {newest}; upgrade it"
        )


def read_json(path: Path) -> dict[str, Any]:
    with parsing(path):
        return dict(parse_json(path.read_bytes(), str(path)))


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    with parsing(path):
        check_version(path, stored := read_json(path), newest)
    return stored


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    with parsing(path):
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())


def write_json(path: Path, value: dict[str, Any]) -> None:
    replace_file(path, (json.dumps(value, indent=2) + "\n").encode())
