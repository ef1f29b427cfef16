"""Work that takes so much memory that a program and all its workers do it one at a time."""

import contextvars
import fcntl
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from siglip_jax.workers.files import SharedFile

Result = TypeVar("Result")

_lock: SharedFile | None = None
_making = threading.Lock()


def exclusive_lock(parents: SharedFile | None = None) -> SharedFile:
    """The first call decides which file it is. A process that dies gives up its lock on it."""
    global _lock
    with _making:
        _lock = _lock or parents or SharedFile.in_memory()
    return _lock


def one_at_a_time(work: Callable[..., Result], *arguments: Any) -> Result:
    """In one thread. Under a mere lock, `malloc` would keep the work's memory for each thread."""

    def locked() -> Result:
        descriptor = exclusive_lock().descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            return work(*arguments)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    with _making:
        thread = _thread_of(os.getpid())
    return thread.submit(contextvars.copy_context().run, locked).result()


@functools.cache
def _thread_of(process: int) -> ThreadPoolExecutor:
    """A forked process inherits no threads."""
    return ThreadPoolExecutor(1)
