"""A path in a bucket. Every request sees the bucket as it is now, and outlasts an outage."""

import contextlib
import errno
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self

import fsspec
from etils.epath.gpath import PosixGPath
from gcsfs.core import GCSFileSystem

from siglip_jax.errors import UserError
from siglip_jax.storage.blocks import BLOCK, BlockReader
from siglip_jax.storage.outages import EmptyFile, patiently
from siglip_jax.storage.paths import Path
from siglip_jax.storage.walking import Tree

BUFFER = 1 << 18  # bytes, between the blocks and a reader's many small reads


@functools.cache
def _client(scheme: str) -> fsspec.AbstractFileSystem:
    """Without a cache of listings, in which another host's new files would never show."""
    try:
        kind = GCSFileSystem if scheme == "gs" else fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UserError(f"{scheme}:// paths need another package: {error}") from None
    return kind(use_listings_cache=False)


def _file_info(client: fsspec.AbstractFileSystem, url: str) -> dict[str, Any]:
    """In one request. gcsfs's `info` makes two or three, in case the name is a folder's."""
    if not isinstance(client, GCSFileSystem):
        return client.info(url)
    bucket, key, _ = client.split_path(url)
    return client.call("GET", "b/{}/o/{}", bucket, key, json_out=True)


class BucketPath(Path):
    """It never goes through epath's own back ends, which change if TensorFlow is installed."""

    _uri_scheme = PosixGPath._uri_scheme

    def resolve(self, strict: bool = False) -> Self:
        return self

    def takes_files(self) -> bool:
        return True

    def holds_checkpoints(self) -> bool:
        """Orbax knows no other bucket, and cuts a name short where a URL's query would begin."""
        return self._uri_scheme == "gs" and not {"?", "#"} & set(str(self))

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._below(self._ask("ls", detail=False)))

    def sizes(self, names: Sequence[str]) -> list[int]:
        """From one listing, rather than a request for each."""
        listing = self._ask("ls", detail=True)
        sizes = {entry["name"].rpartition("/")[2]: int(entry["size"]) for entry in listing}
        if missing := set(names) - sizes.keys():
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self / min(missing)))
        return [sizes[name] for name in names]

    def tree(self, unwanted: Callable[[str], bool]) -> Tree:
        return Tree([name for name in self._below(self._ask("find")) if not name.endswith("/")])

    def open(self, mode: str = "r", *, encoding: str | None = None, **_: Any) -> IO[Any]:
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"{self} can only be written whole, by write_bytes")
        start = self._start()
        file = (
            io.BufferedReader(self._blocks(start), BUFFER)
            if len(start) == BLOCK
            else io.BytesIO(start)
        )
        return file if mode == "rb" else io.TextIOWrapper(file, encoding or "utf-8")

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read(file.seek(0, io.SEEK_END) - file.seek(0))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        """Readers see the old content or the new: an upload is atomic."""
        self._ask("pipe_file", data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        return self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once a file is in it. gcsfs would go on to create a missing bucket."""

    def unlink(self, missing_ok: bool = False) -> None:
        """A missing file is no error, since an attempt whose answer was lost may have taken it."""
        with contextlib.suppress(FileNotFoundError):
            self._ask("rm_file")

    def rmtree(self, missing_ok: bool = False) -> None:
        """File by file: gcsfs's `rm` would take brackets in the name for a pattern."""
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: (self / name).unlink(), self.files()))

    def _start(self) -> bytes:
        """The first block. It is all of a small file, which thus costs one request."""
        try:
            return self._ask("cat_file", start=0, end=BLOCK)
        except EmptyFile:
            return b""

    def _blocks(self, first: bytes) -> BlockReader:
        found = patiently(str(self), functools.partial(_file_info, _client(self._uri_scheme)))
        # If the file is replaced meanwhile, its blocks are refused rather than mixed.
        version = {"generation": found["generation"]} if "generation" in found else {}

        def fetch(start: int, end: int) -> bytes:
            return self._ask("cat_file", start=start, end=end, **version)

        return BlockReader(fetch, int(found["size"]), first)

    def _ask(self, request: str, *arguments: Any, **options: Any) -> Any:
        return patiently(
            str(self), getattr(_client(self._uri_scheme), request), *arguments, **options
        )

    def _kind(self) -> str | None:
        """gcsfs's own `isdir` says no when the connection fails."""
        try:
            return self._ask("info")["type"]
        except FileNotFoundError:
            return None

    def _below(self, listing: list[str]) -> Iterator[str]:
        """Relative names. A listing may include the folder itself, as consoles store one."""
        start = f"{str(self).partition('://')[2]}/"
        return filter(None, (name[len(start) :] for name in listing if name.startswith(start)))
