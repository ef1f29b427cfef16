"""Calls on one object, made on all cores."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from siglip_jax.workers.cores import core_count
from siglip_jax.workers.messages import Kind, Message
from siglip_jax.workers.pool import Call, settle, worker_pool

Target = TypeVar("Target")
Result = TypeVar("Result")

START_SECONDS = 0.5  # about what it takes to start a worker

_numbers = itertools.count()


class Job(contextlib.AbstractContextManager, Generic[Target]):
    """Each worker gets a copy of `target`. A call's result must not depend on which one makes it.

    Unless a number of `workers` is stated, calls run on threads until they have taken as long as
    starting processes does, and then until those are ready. So a small job never waits for any.
    """

    def __init__(self, target: Target, workers: int | None = None):
        self._stack = contextlib.ExitStack()
        self._pool = self._stack.enter_context(worker_pool(workers))
        self.width = self._pool.size or core_count()  # calls that can compute at the same time
        self._number = next(_numbers)
        self._target: Target | None = target  # until the workers take over
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(self.width, "siglip-decode")
        self._seconds = 0.0  # that calls have taken on threads
        self._loaded: Future[None] | None = None
        self._unanswered: set[Future[Any]] = set()
        self._is_closed = False

    def submit(
        self, function: Callable[..., Result], *arguments: Any, lane: int | None = None
    ) -> Future[Result]:
        """`function(target, *arguments)`.

        A call that mostly waits for storage names a `lane`. It takes no core's place, and goes to
        the same worker as that lane's last call did, where its file may still be open.
        """
        result: Future[Result] = Future()
        self._unanswered.add(result)
        result.add_done_callback(self._unanswered.discard)
        call = result, function, arguments, lane
        if self._is_closed:
            result.cancel()
        elif self._target is None:
            self._send(*call)
        elif lane is None:
            self._threads.submit(self._run, *call)
        else:  # Unlike a pool's, this thread does not keep a program from ending during an outage.
            threading.Thread(None, self._run, "siglip-storage", call, daemon=True).start()
        return result

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._is_closed = True
        for result in self._unanswered.copy():
            result.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.forget(self._number)
        self._stack.close()

    def _run(
        self, result: Future[Any], function: Callable[..., Any], arguments: tuple, lane: int | None
    ) -> None:
        """Here, unless the workers have become ready while the call waited for its thread."""
        try:
            if (target := self._own_target()) is None:
                self._send(result, function, arguments, lane)
                return
            start = time.perf_counter()
            value = function(target, *arguments)
            self._seconds += time.perf_counter() - start
            settle(result, value)
        except BaseException as error:
            settle(result, error=error)

    def _own_target(self) -> Target | None:
        is_worth_it = self._pool.is_started or self._seconds > START_SECONDS * self.width
        with self._lock:
            if self._pool.size and is_worth_it and not (self._loaded or self._is_closed):
                load = Call(Message.of(Kind.LOAD, self._number, self._target), Future())
                self._pool.load(load)
                self._loaded = load.result
        if self._loaded and (self._loaded.done() or self._pool.requested):
            self._loaded.result()
            self._target = None  # which closes any files that it holds
        return self._target

    def _send(
        self, result: Future[Any], function: Callable[..., Any], arguments: tuple, lane: int | None
    ) -> None:
        kind = Kind.COMPUTE if lane is None else Kind.WAIT
        message = Message.of(kind, next(_numbers), (self._number, function, arguments))
        self._pool.submit(Call(message, result), lane)
