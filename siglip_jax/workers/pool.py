"""Worker processes, and which call goes to which."""

import collections
import contextlib
import logging
import math
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from siglip_jax.errors import Outage
from siglip_jax.workers.cores import core_count
from siglip_jax.workers.exclusive import exclusive_lock
from siglip_jax.workers.messages import Kind, Message, receive

MOST_BY_DEFAULT = 64
DEPTH = 2  # calls that a worker is given at a time, so that it never waits for the next
REPLACEMENTS = 3  # of workers that die; a picture that crashes its decoder would go on for ever
REPEAT_SECONDS = 60  # between warnings of one kind, since all workers meet an outage
OPEN_FILES = 65_536  # Shards, batches and unanswered calls all count, and 1,024 is the usual limit.
START = "import sys; sys.path[:] = sys.argv[3:]; import siglip_jax.workers.worker as worker; "
START += "worker.main(*map(int, sys.argv[1:3]))"
# Each worker has one core, and none may take an accelerator.
ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "JAX_PLATFORMS": "cpu"}
ENVIRONMENT |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# glibc would give each picture's memory back to the system, and fault it in again for the next.
# It still does with the blocks of a huge picture, which Pillow makes just under 16 MiB.
ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(15 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
# These reach a whole job. Its trainer then needs batches until it has saved.
BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

logger = logging.getLogger(__name__)


class WorkersLost(Outage):
    """Workers keep dying."""


class Call(NamedTuple):
    message: Message
    result: Future[Any]


class _Process:
    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}  # that it has not answered yet
        self.channel, theirs = socket.socketpair()
        descriptors = theirs.fileno(), exclusive_lock().descriptor
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)  # which the child inherits
        try:
            self.child = subprocess.Popen(
                [sys.executable, "-c", START, *map(str, (*descriptors, *sys.path))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | ENVIRONMENT,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def assign(self, call: Call) -> None:
        self.send(call.message)
        self.calls[call.message.number] = call

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # Its listener will find it dead.
            message.send(self.channel)

    def backlog(self) -> int:
        kinds = [call.message.kind for call in self.calls.values()]
        return kinds.count(Kind.COMPUTE) + DEPTH * kinds.count(Kind.LOAD)


def default_size() -> int:
    return min(core_count(), MOST_BY_DEFAULT)


class Pool:
    """`size` workers, once started. By default that is one for each core, and only on demand."""

    def __init__(self, size: int | None):
        self.requested = size
        self.size = default_size() if size is None else size
        self.users = 0
        self._processes: list[_Process] = []
        self._loads: dict[int, Call] = {}  # by job
        self._queue: collections.deque[Call] = collections.deque()
        self._lock = threading.RLock()  # The garbage collector may close a job at any point.
        self._deaths = 0
        self._failure: BaseException | None = None
        self._warned: dict[str, float] = {}  # when, by the warning's template

    @property
    def is_started(self) -> bool:
        return bool(self._processes)

    def start(self) -> None:
        with self._lock:
            while len(self._processes) < self.size and not self._failure:
                self._processes.append(self._launch())

    def load(self, call: Call) -> None:
        """Gives a job's target to every worker. The first that has it answers."""
        with self._lock:
            self.start()
            if self._failure:
                raise self._failure
            self._loads[call.message.number] = call
            for process in self._processes:
                process.assign(call)

    def forget(self, job: int) -> None:
        with self._lock:
            if self._loads.pop(job, None) and not self._failure:
                for process in self._processes:
                    process.send(Message.of(Kind.FORGET, job))

    def submit(self, call: Call, affinity: int | None = None) -> None:
        """Calls with the same `affinity` go to one worker, and others to the least busy."""
        with self._lock:
            if self._failure:
                set_outcome(call.result, error=self._failure)
            elif affinity is not None:
                self._processes[affinity % len(self._processes)].assign(call)
            else:
                self._queue.append(call)
                self._dispatch(min(self._processes, key=_Process.backlog))

    def close(self) -> None:
        self._fail(RuntimeError("the workers have been stopped"))
        for process in self._processes:
            process.child.wait()

    def disown(self) -> None:
        """In a forked child, which must neither give the workers orders nor keep them alive."""
        self._lock = threading.RLock()
        self._failure = RuntimeError("these input workers belong to the parent process")
        while self._processes:
            self._processes.pop().channel.close()

    def _dispatch(self, process: _Process) -> None:
        while self._queue and process.backlog() < DEPTH:
            if not (call := self._queue.popleft()).result.done():
                process.assign(call)

    def _launch(self) -> _Process:
        process = _Process()
        threading.Thread(None, self._listen, "siglip-worker", [process], daemon=True).start()
        return process

    def _listen(self, process: _Process) -> None:
        try:
            while answer := receive(process.channel):
                if answer.kind == Kind.LOG:
                    self._log(*answer.content())
                else:
                    self._accept(process, answer)
            self._replace(process)
        except BaseException as error:  # Whoever waits for a result must not wait for ever.
            self._fail(error)
        finally:
            process.channel.close()

    def _accept(self, process: _Process, answer: Message) -> None:
        content = answer.content()
        with self._lock:
            call = process.calls.pop(answer.number, None)
            self._dispatch(process)
        if call:
            set_outcome(call.result, **{"error" if answer.kind == Kind.ERROR else "value": content})

    def _log(self, name: str, level: int, template: str, text: str) -> None:
        if time.monotonic() > self._warned.get(template, -math.inf) + REPEAT_SECONDS:
            self._warned[template] = time.monotonic()
            logging.getLogger(name).log(level, "%s", text)

    def _replace(self, dead: _Process) -> None:
        """A call has no effect but its result, so another worker can make it again."""
        code = dead.child.wait()
        with self._lock:
            if self._failure:
                return
            cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
            self._deaths += 1
            if self._deaths > REPLACEMENTS:
                raise WorkersLost(
                    f"{self._deaths} input workers have died (the last: {cause}). "
                    "If memory is short, lower data.workers or data.shuffle_mib"
                )
            logger.warning("An input worker has died (%s); another takes over its work", cause)
            self._processes[self._processes.index(dead)] = process = self._launch()
            for call in (self._loads | dead.calls).values():
                process.assign(call)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            calls = [*self._queue]
            self._queue.clear()
            self._loads.clear()
            for process in self._processes:
                process.child.kill()
                calls += process.calls.values()
                process.calls = {}
        for call in calls:
            set_outcome(call.result, error=self._failure)


def set_outcome(result: Future[Any], value: Any = None, error: BaseException | None = None) -> None:
    with contextlib.suppress(InvalidStateError):  # It was answered or cancelled meanwhile.
        result.set_exception(error) if error else result.set_result(value)


_pools: list[Pool] = []
_pools_lock = threading.RLock()


def _disown_pools() -> None:
    while _pools:
        _pools.pop().disown()


os.register_at_fork(after_in_child=_disown_pools)


def _allow_more_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it states.
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def worker_pool(size: int | None = None) -> Iterator[Pool]:
    """Jobs within the block share these workers, which end when the last user is done.

    A stated `size` starts them at once, and 0 keeps all work in this process.
    """
    with _pools_lock:
        pool = next((pool for pool in _pools if size in (None, pool.requested)), None)
        if pool is None:
            _allow_more_files()
            _pools.append(pool := Pool(size))
        pool.users += 1
    try:
        if size:
            pool.start()
        yield pool
    finally:
        with _pools_lock:
            pool.users -= 1
            if is_last := not pool.users and pool in _pools:
                _pools.remove(pool)
        if is_last:
            pool.close()
