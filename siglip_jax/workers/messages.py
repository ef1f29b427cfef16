"""What a process and its own workers say to each other, on sockets that no one else can reach."""

import enum
import errno
import io
import os
import pickle
import socket
import struct
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from siglip_jax.workers.files import SharedFile

HEADER = struct.Struct("Bq")
MOST_FILES = 253  # Linux passes no more at a time.
LARGE_ARRAY = 16 << 20  # bytes; all workers map such an array, rather than each having a copy
CHEAP_BYTES = 64 << 20  # the most that is worth copying into every worker


class Kind(enum.IntEnum):
    LOAD = 0  # a job's target
    FORGET = 1
    COMPUTE = 2
    WAIT = 3  # a call that mostly waits for storage, and so gets a thread of its own
    RESULT = 4
    ERROR = 5
    LOG = 6


class Message(NamedTuple):
    """Its content is in the first file, so it can be of any size. The content names the others."""

    kind: Kind
    number: int  # of the job or call
    files: list[SharedFile]

    @classmethod
    def of(cls, kind: Kind, number: int, content: Any = None) -> "Message":
        body, files = io.BytesIO(), [SharedFile.in_memory()]
        _Packer(body, files).dump(content)
        if len(files) > MOST_FILES:
            raise OSError(errno.EMFILE, f"it uses more than {MOST_FILES} shared files")
        files[0].write(0, body.getbuffer())
        return cls(kind, number, files)

    def content(self) -> Any:
        body = self.files[0].read(0, os.fstat(self.files[0].descriptor).st_size)
        return _Unpacker(io.BytesIO(body), self.files).load()

    def send(self, channel: socket.socket) -> None:
        descriptors = [file.descriptor for file in self.files]
        socket.send_fds(channel, [HEADER.pack(self.kind, self.number)], descriptors)


def receive(channel: socket.socket) -> Message | None:
    """None when the other end has closed."""
    try:
        header, descriptors, flags, _ = socket.recv_fds(channel, HEADER.size, MOST_FILES)
    except ConnectionError:
        return None
    files = list(map(SharedFile, descriptors))
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, "Too many open files: raise `ulimit -n`")
    if not header:
        return None
    kind, number = HEADER.unpack(header)
    return Message(Kind(kind), number, files)


def is_cheap_to_send(content: Any, refused: type) -> bool:
    """Whether it pickles, to at most `CHEAP_BYTES`, and holds nothing of the `refused` type."""
    try:
        _Gauge(refused).dump(content)
    except Exception:  # An object's own pickling may raise anything.
        return False
    return True


class _Gauge(cloudpickle.Pickler):
    """Stores nothing, and stops at the limit."""

    def __init__(self, refused: type):
        self._refused, self._bytes = refused, 0
        super().__init__(self)

    def write(self, content: Any) -> None:
        self._bytes += memoryview(content).nbytes
        if self._bytes > CHEAP_BYTES:
            raise OverflowError

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._refused) or (
            isinstance(value, np.ndarray) and value.nbytes > CHEAP_BYTES
        ):
            raise OverflowError
        return super().reducer_override(value)


def _attached(place: int) -> SharedFile:
    raise NotImplementedError("only a name, for which `_Unpacker` looks among a message's files")


class _Packer(cloudpickle.Pickler):
    """cloudpickle also sends what a user's script defines, so no worker need run that script."""

    def __init__(self, body: io.BytesIO, files: list[SharedFile]):
        super().__init__(body)
        self._files = files

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SharedFile):
            self._files.append(value)
            return _attached, (len(self._files) - 1,)
        if type(value) is np.ndarray and value.nbytes >= LARGE_ARRAY and value.dtype != object:
            file = SharedFile.in_memory()
            file.write(0, np.ascontiguousarray(value).ravel().view(np.uint8))
            return SharedFile.array, (file, value.shape, value.dtype)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, body: io.BytesIO, files: list[SharedFile]):
        super().__init__(body)
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _attached.__name__):
            return self._files.__getitem__
        return super().find_class(module, name)
