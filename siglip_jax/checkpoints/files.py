"""Reading a checkpoint's files, with errors that name the file."""

import contextlib
import json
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


def read_json(path: epath.Path) -> dict[str, Any]:
    with parsing(path):
        return dict(json.loads(path.read_bytes()))


def read_tokenizer_json(path: epath.Path) -> tokenizers.Tokenizer:
    with parsing(path):
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())


def write_json(path: epath.Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
