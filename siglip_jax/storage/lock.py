"""One writer to a folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import filelock

from siglip_jax.errors import Outage, UserError
from siglip_jax.storage.background import in_background
from siglip_jax.storage.paths import Path, PathLike, is_remote

RENEWAL_SECONDS = 10.0


@contextlib.contextmanager
def sole_writer(folder: PathLike) -> Iterator[Callable[[], None]]:
    """Refuses a folder that is in use. Gives a check, for before writing, that it is still ours."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    in_use = UserError(f"another trainer is writing to {folder}; stop it, or use another --workdir")
    if is_remote(folder):
        yield from _lease(folder / ".lease", in_use)
    else:
        with lock_file(folder / ".lock", in_use):
            yield lambda: None


def lock_file(path: PathLike, if_taken: Exception) -> contextlib.AbstractContextManager:
    """Takes a lock on a disk. The system releases it when the process dies."""
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise if_taken from None


def _lease(path: Path, in_use: Exception) -> Iterator[Callable[[], None]]:
    """Buckets have no locks. The holder keeps rewriting a file; one that stays still is dead."""
    owner, released = uuid.uuid4().hex, threading.Event()

    def read() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    def check() -> None:
        if not read().startswith(owner):
            raise in_use

    def hold() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError, Outage):  # tried again at the next renewal
                check()
                path.write_text(f"{owner} {time.time()}")
        check()
        path.unlink()

    if found := read():
        time.sleep(3 * RENEWAL_SECONDS)
        if read() not in (found, ""):
            raise in_use
    path.write_text(owner)
    time.sleep(RENEWAL_SECONDS / 5)  # Of two that start at once, the later write wins.
    check()
    holding = in_background(hold)
    try:
        yield check
    finally:
        released.set()
        wait([holding], RENEWAL_SECONDS)  # No longer, in an outage: the lease goes stale by itself.
