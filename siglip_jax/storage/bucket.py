"""A path in a bucket. Every request sees the bucket as it is now, and outlasts an outage."""

import contextlib
import errno
import functools
import io
import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self

import fsspec
from etils.epath.gpath import PosixGPath

from siglip_jax.storage.blocks import BlockReader
from siglip_jax.storage.outages import EmptyFile, Unusable
from siglip_jax.storage.paths import Path
from siglip_jax.storage.store import Store, Version, replaced
from siglip_jax.storage.walking import Tree

BUFFER = 1 << 18  # bytes, between the blocks and a reader's many small reads


@functools.cache
def _connect(scheme: str) -> Store:
    """Each client is slow to import, so only the one in use is."""
    try:
        if scheme == "gs":
            from siglip_jax.storage.gcs import GoogleStore

            return GoogleStore()
        if scheme == "s3":
            from siglip_jax.storage.s3 import S3Store

            return S3Store()
        return Store(fsspec.get_filesystem_class(scheme))
    except ImportError as error:
        advice = "; install it with: pip install 'siglip-jax[s3]'" if scheme == "s3" else ""
        raise Unusable(f"{scheme}:// paths need another package ({error}){advice}") from None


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

    def holds_array_records(self) -> bool:
        return self._uri_scheme == "gs"

    def exists(self) -> bool:
        return self._store.kind(self._url) is not None

    def is_dir(self) -> bool:
        return self._store.kind(self._url) == "directory"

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
        version = self._store.open(self._url)
        file = (
            io.BufferedReader(self._blocks(version), BUFFER)
            if len(version.first) < version.size
            else io.BytesIO(version.first)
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
        """A folder is there once a file is in it. fsspec would go on to create a missing bucket."""

    def unlink(self, missing_ok: bool = False) -> None:
        """A missing file is no error, since an attempt whose answer was lost may have taken it."""
        with contextlib.suppress(FileNotFoundError):
            self._ask("rm_file")

    def rmtree(self, missing_ok: bool = False) -> None:
        """File by file: fsspec's `rm` would take brackets in the name for a pattern."""
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: (self / name).unlink(), self.files()))

    @property
    def _store(self) -> Store:
        return _connect(self._uri_scheme)

    @property
    def _url(self) -> str:
        """Without `..`, which a table's paths may hold, and a bucket would take for a name."""
        if "/.." not in (url := str(self)):
            return url
        scheme, _, bucket, key = url.split("/", 3)
        return f"{scheme}//{bucket}{posixpath.normpath(f'/{key}')}".rstrip("/")

    def _blocks(self, version: Version) -> BlockReader:
        def fetch(start: int, end: int) -> bytes:
            try:
                return version.fetch(start, end)
            except (FileNotFoundError, EmptyFile):
                raise replaced(str(self)) from None

        return BlockReader(fetch, version.size, version.first)

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._store.ask(self._url, method, *arguments, **options)

    def _below(self, listing: list[str]) -> Iterator[str]:
        """Relative names. A listing may include the folder itself, as consoles store one."""
        start = f"{self._url.partition('://')[2]}/"
        return filter(None, (name[len(start) :] for name in listing if name.startswith(start)))
