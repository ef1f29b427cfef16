"""What differs from one kind of bucket to the next. This much serves any that fsspec knows."""

import errno
from collections.abc import Callable
from typing import Any, NamedTuple

import fsspec

from siglip_jax.storage.blocks import BLOCK
from siglip_jax.storage.outages import EmptyFile, Fault, with_retries


class Version(NamedTuple):
    """A file as it was when it was opened. `fetch(start, end)` gives no part of a later one."""

    first: bytes  # its first block
    size: int
    fetch: Callable[[int, int], bytes]


class Store:
    def __init__(self, kind: type[fsspec.AbstractFileSystem]):
        """Without a cache of listings, in which another host's new files would never show."""
        self.client = kind(use_listings_cache=False)

    def ask(self, url: str, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the client on `url`."""
        return self.retry(url, getattr(self.client, method), url, *arguments, **options)

    def retry(self, url: str, request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Makes a request about `url`, for as long as an outage lasts."""
        return with_retries(url, lambda: request(*arguments, **options), self.diagnose)

    def kind(self, url: str) -> str | None:
        """Whether it is a "file", a "directory" or absent. fsspec's `isdir` hides an outage."""
        try:
            return self.ask(url, "info")["type"]
        except FileNotFoundError:
            return None

    def open(self, url: str) -> Version:
        """The first block is all of a small file, which thus costs one request."""
        try:
            first = self.ask(url, "cat_file", start=0, end=BLOCK)
        except EmptyFile:
            first = b""
        size, version = self.describe(url) if len(first) == BLOCK else (len(first), {})

        def fetch(start: int, end: int) -> bytes:
            return self.ask(url, "cat_file", start=start, end=end, **version)

        return Version(first, size, fetch)

    def describe(self, url: str) -> tuple[int, dict[str, str]]:
        """A file's size, and the options with which `cat_file` keeps to its present version."""
        return int(self.ask(url, "info")["size"]), {}

    def diagnose(self, error: Exception) -> Fault:
        """What an error of the client means."""
        return Fault.of(error, getattr(error, "status", None))


def replaced(url: str) -> OSError:
    return OSError(errno.EINVAL, "Replaced or deleted while it was being read", url)
