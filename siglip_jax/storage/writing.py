"""Writing so that a kill leaves nothing that could be taken for a whole output."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator

from siglip_jax.errors import require
from siglip_jax.storage.ownership import FileKind, check_empty, check_replaceable
from siglip_jax.storage.paths import Path, PathLike, is_remote
from siglip_jax.storage.scratch import (
    UNFINISHED,
    clear_abandoned,
    scratch_folder,
    unfinished_path,
    unfinished_paths,
)

UPLOAD_SECONDS = 30
# Readers know a folder by one of these, so it arrives after all the rest.
KEY_FILES = ("config.json", "config.pbtxt", "export.json", "reference.json")
# While files arrive in a folder one by one, this lists them, for the next attempt to replace.
MANIFEST = f"arrivals{UNFINISHED}"


def replace_file(path: Path, content: bytes) -> None:
    """Leaves the old content or the new, wherever the process is killed and whoever else writes."""
    if is_remote(path):
        path.write_bytes(content)
        return
    partial = unfinished_path(path)
    try:
        partial.write_bytes(content)
        with contextlib.suppress(OSError):  # It is new, or the disk has no permissions.
            shutil.copymode(path, partial)
        partial.replace(path)
    except FileNotFoundError:
        if not path.exists():  # Otherwise another writer has just won, and swept up as below.
            raise
    finally:
        partial.unlink(missing_ok=True)
    for left_by_a_kill in unfinished_paths(path):
        with contextlib.suppress(OSError):
            left_by_a_kill.unlink()


def write_output(path: PathLike, kind: FileKind, content: bytes) -> None:
    """Writes a file that the user named, through any link. It replaces only one of its `kind`."""
    check_replaceable(path, kind)
    target = _through_links(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, content)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A local folder to fill. Only on success do its files reach `path`, which is new or empty.

    A folder that exists is filled, never replaced: it may be a mount point, or someone's working
    directory.
    """
    check_empty(path, but_for=_unfinished_files(Path(path)))
    folder, beside = _through_links(path), None
    if not is_remote(folder):
        inside = folder / "output"
        in_use = [clear_abandoned(target) for target in (folder, inside)]
        require(not any(in_use), f"another command is writing {path}; choose another folder")
        beside = inside if folder.exists() else folder
        beside.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(beside) as filled:
        yield filled
        if is_remote(folder) or folder.exists():
            _move_in(filled, folder)
        else:
            os.rename(filled, folder)


def _through_links(path: PathLike) -> Path:
    return Path(path if is_remote(path) else os.path.realpath(path))


def _unfinished_files(folder: Path) -> list[str]:
    return json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).exists() else []


def _move_in(filled: Path, folder: Path) -> None:
    names = sorted(os.listdir(filled), key=KEY_FILES.__contains__)
    abandoned = _unfinished_files(folder)
    present = list(folder.iterdir()) if folder.exists() else []
    for path in sorted(present, key=lambda path: path.name not in KEY_FILES):
        if path.name in abandoned:
            path.rmtree() if path.is_dir() else path.unlink()
        else:
            require(path.name not in names, f"{path} has appeared meanwhile, and was left alone")
    replace_file(folder / MANIFEST, json.dumps(names).encode())
    if is_remote(folder):
        _upload(filled, folder)
    else:
        for name in names:
            shutil.move(filled / name, folder / name)
    (folder / MANIFEST).unlink()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """For a library that writes only to disks: a local folder whose files end up in `folder`."""
    if not is_remote(folder):
        yield folder
        return
    with scratch_folder() as scratch:
        yield scratch
        _upload(scratch, folder)


def _upload(local: Path, folder: Path) -> None:
    for name in sorted(local.files(), key=lambda name: os.path.basename(name) in KEY_FILES):
        (folder / name).write_bytes((local / name).read_bytes())


class GrowingFile:
    """A log that starts as `content`. A bucket cannot append, so it gets it whole now and then."""

    def __init__(self, path: Path, content: bytes):
        replace_file(path, content)
        self._path = path
        self._content = bytearray(content) if is_remote(path) else None
        self._uploaded = time.monotonic()

    def append(self, data: bytes) -> None:
        if self._content is None:
            with open(self._path, "ab") as file:
                file.write(data)
            return
        self._content += data
        if time.monotonic() > self._uploaded + UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._content is not None:
            self._path.write_bytes(bytes(self._content))
            self._uploaded = time.monotonic()
