"""Work that takes so much memory that a program and all its workers do one piece at a time."""

import contextvars
import fcntl
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from siglip_jax.workers.files import SharedFile

Result = TypeVar("Result")

_threads: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork inherits no threads
_locks: dict[str, SharedFile] = {}


def turn_lock(parents: SharedFile | None = None) -> SharedFile:
    """The first call settles which file it is. A process that dies gives up its lock on it."""
    return _locks.setdefault("turn", parents or SharedFile.in_memory())


def one_at_a_time(work: Callable[..., Result], *arguments: Any) -> Result:
    """In one thread. Under a mere lock, `malloc` would keep the work's memory for each thread."""

    def in_turn() -> Result:
        descriptor = turn_lock().descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            return work(*arguments)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)

    thread = _threads.setdefault(os.getpid(), ThreadPoolExecutor(1))
    return thread.submit(contextvars.copy_context().run, in_turn).result()
