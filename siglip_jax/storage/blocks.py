"""Reading a remote file in large blocks, ahead of its reader."""

import contextlib
import contextvars
import errno
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from siglip_jax.storage.background import in_background

BLOCK = 4 << 20  # bytes in one request
MAX_AHEAD = 8  # blocks on their way at once
MAX_AHEAD_IN_ALL = 32  # for files that are read side by side
PLACES = 2  # Parquet is read at two places in turn: its pictures and its captions.

_most_ahead = contextvars.ContextVar("most_ahead", default=MAX_AHEAD)


@contextlib.contextmanager
def one_of(files: int) -> Iterator[None]:
    """A file that is opened in here is read beside so many, and keeps few blocks in memory."""
    token = _most_ahead.set(min(MAX_AHEAD, MAX_AHEAD_IN_ALL // files))
    try:
        yield
    finally:
        _most_ahead.reset(token)


class BlockReader(io.RawIOBase):
    """A file of `size` bytes, of which `fetch(start, end)` gives a part, after the `first`.

    The further a reader goes in order, the more blocks are fetched ahead. A jump fetches one.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, first: bytes):
        self._fetch, self._size = fetch, size
        self._position, self._most_ahead = 0, _most_ahead.get()
        self._blocks: dict[int, Future[bytes]] = {0: Future()}  # the least recently wanted first
        self._blocks[0].set_result(first)
        self._streaks = {-1: 0}  # for each block read so far, how many in a row led up to it

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, offset = divmod(self._position, BLOCK)
        block = self._request(number)
        if number not in self._streaks:
            self._read_ahead(number)
        piece = memoryview(block.result())[offset : offset + len(buffer)]
        if not piece:  # Readers would take that for the end.
            raise OSError(errno.EIO, "the file has shrunk since it was opened")
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def _read_ahead(self, number: int) -> None:
        streak = self._streaks[number] = self._streaks.get(number - 1, -1) + 1
        last = min(number + min(4 * streak, self._most_ahead), (self._size - 1) // BLOCK)
        for later in range(number + 1, last + 1):
            self._request(later)

    def _request(self, number: int) -> Future[bytes]:
        start, end = number * BLOCK, min((number + 1) * BLOCK, self._size)
        block = self._blocks.pop(number, None) or in_background(self._fetch, start, end)
        self._blocks[number] = block
        if len(self._blocks) > PLACES + self._most_ahead * 5 // 4:
            del self._blocks[next(iter(self._blocks))]
        return block
