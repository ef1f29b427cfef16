"""One type for all paths."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from etils.epath.gpath import PosixGPath

from siglip_jax.errors import UserError
from siglip_jax.storage.walking import Tree, walk

PathLike = str | os.PathLike[str]

BUCKET_SCHEMES = ("gs", "s3", "az", "hf")
WILDCARD = re.compile(r"[*?[]")


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


class Path(PosixGPath):
    """A local path or, given a URL, a `BucketPath`.

    It is an `epath.Path`, so Orbax takes it as it is, and reaches files through its methods.
    """

    def __new__(cls, *parts: PathLike) -> Any:
        if cls is not Path or not (parts and is_remote(parts[0])):
            return super().__new__(cls, *parts)
        if os.fspath(parts[0]).partition("://")[0] not in BUCKET_SCHEMES:
            raise UserError(f"{parts[0]} is neither a local path nor a gs:// or s3:// one")
        from siglip_jax.storage.bucket import BucketPath  # fsspec is slow to import.

        return BucketPath(*parts)

    @property
    def _uri_scheme(self) -> str | None:
        return None  # epath would take the folders /gs, /s3 and /hf for buckets.

    def glob(self, pattern: str) -> Iterator[Self]:
        """Only `pattern` has wildcards: the brackets of a folder such as `Thesis [2026]` are text.

        As in a shell, they match no hidden name.
        """
        first, _, rest = pattern.partition("/")
        if not WILDCARD.search(first):
            found = [self / first] if rest or (self / first).exists() else []
        elif self.is_dir():
            names = fnmatch.filter((path.name for path in self.iterdir()), first)
            found = [self / name for name in sorted(names) if not name.startswith(".")]
        else:
            found = []
        for path in found:
            yield from path.glob(rest) if rest else [path]

    def sizes(self, names: Sequence[str]) -> list[int]:
        """The bytes in these files of this folder."""
        return [os.path.getsize(os.path.join(self, name)) for name in names]

    def takes_files(self) -> bool:
        """Whether this folder needs no making before a file is written in it."""
        return self.is_dir()

    def holds_checkpoints(self) -> bool:
        """Whether Orbax can write here."""
        return True

    def holds_array_records(self) -> bool:
        """Whether ArrayRecord's reader, which opens its files by itself, can read here."""
        return True

    def files(self) -> Iterator[str]:
        """Every file below this folder, as a relative path. Hidden folders may be left out."""
        return iter(self.tree(lambda name: name.startswith(".")).files)

    def tree(self, unwanted: Callable[[str], bool]) -> Tree:
        """What is below this folder. Folders with an `unwanted` name may be left out."""
        return walk(str(self), unwanted)
