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
        self._number, self._target = next(_numbers), [target]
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
        if self._is_closed:
            result.cancel()
        elif self._goes_to_workers():
            kind = Kind.COMPUTE if lane is None else Kind.WAIT
            message = Message.of(kind, next(_numbers), (self._number, function, arguments))
            self._pool.submit(Call(message, result), lane)
        elif lane is None:
            self._threads.submit(self._run, result, function, *self._target, *arguments)
        else:  # Unlike a pool's, this thread does not keep a program from ending during an outage.
            call = (result, function, *self._target, *arguments)
            threading.Thread(None, self._run, "siglip-storage", call, daemon=True).start()
        return result

    def expect_much(self) -> None:
        """Starts the workers now, and makes every further call wait for them."""
        if self._pool.size:
            self._load().result()

    def __exit__(self, *_: Any) -> None:
        self._is_closed = True
        for result in self._unanswered.copy():
            result.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.forget(self._number)
        self._stack.close()

    def _goes_to_workers(self) -> bool:
        is_worth_it = self._pool.is_started or self._seconds > START_SECONDS * self.width
        if not (self._pool.size and is_worth_it):
            return False
        if not (self._load().done() or self._pool.requested):
            return False
        self._load().result()
        self._target.clear()  # with any files that it holds open
        return True

    def _load(self) -> Future[None]:
        if self._loaded is None:
            self._loaded = Future()
            self._pool.load(Call(Message.of(Kind.LOAD, self._number, *self._target), self._loaded))
        return self._loaded

    def _run(self, result: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
        start = time.perf_counter()
        try:
            settle(result, function(*arguments))
        except BaseException as error:
            settle(result, error=error)
        self._seconds += time.perf_counter() - start
