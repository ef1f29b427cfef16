"""Shared memory without a name, which the system frees when its last user ends, however it ends."""

import math
import mmap
import os
import tempfile
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike


class SharedFile:
    """A worker that is sent one reads and writes the same bytes."""

    def __init__(self, descriptor: int):
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def in_memory(cls, size: int = 0) -> Self:
        """Unlike /dev/shm, it is not held to 64 MB in a container. Only Linux has such files."""
        file = cls(os.memfd_create("siglip")) if hasattr(os, "memfd_create") else cls.on_disk()
        if size:
            os.ftruncate(file.descriptor, size)
        return file

    @classmethod
    def on_disk(cls) -> Self:
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)

    def write(self, offset: int, buffer: Any) -> int:
        """Tells where it ends."""
        rest = memoryview(buffer).cast("B")
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        return offset

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, offset: int = 0) -> np.ndarray:
        """A view of the file, with no copy."""
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, mmap.mmap(self.descriptor, end), offset)
