"""Calls on one object, made on all cores."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from siglip_jax.storage.background import in_background
from siglip_jax.workers.cores import core_count
from siglip_jax.workers.messages import Kind, Message
from siglip_jax.workers.pool import Call, set_outcome, worker_pool

Target = TypeVar("Target")
Result = TypeVar("Result")
Work = tuple[Callable[..., Any], tuple]  # a function, and its arguments after the target

START_SECONDS = 0.5  # about what it takes to start a worker

logger = logging.getLogger(__name__)
_numbers = itertools.count()


class Job(contextlib.AbstractContextManager, Generic[Target]):
    """Each worker gets a copy of `target`. A call's result must not depend on which one makes it.

    Unless a number of `workers` is stated, calls run on threads until they have taken as long as
    starting processes does, and then until those are ready. So a small job never waits for any.
    If the workers cannot be given the target, or with `threads_only`, the threads go on.
    """

    def __init__(self, target: Target, workers: int | None = None, *, threads_only: bool = False):
        self._stack = contextlib.ExitStack()
        self._pool = self._stack.enter_context(worker_pool(workers))
        self.width = self._pool.size or core_count()  # calls that can compute at the same time
        self._number = next(_numbers)
        self._target: Target | None = target  # until the workers take over
        self._lock = threading.Condition()
        self._threads = ThreadPoolExecutor(self.width, "siglip-decode")
        self._seconds = 0.0  # that calls have taken on threads
        self._running = 0  # calls on threads
        self._may_hand_over = bool(self._pool.size) and not threads_only
        self._loaded: Future[None] | None = None
        self._unanswered: set[Future[Any]] = set()
        self._is_closed = False

    def submit(
        self, function: Callable[..., Result], *arguments: Any, affinity: int | None = None
    ) -> Future[Result]:
        """`function(target, *arguments)`.

        A call that mostly waits for storage has an `affinity`. It takes no core's place, and goes
        to the same worker as the last call with that number, where its file may still be open.
        """
        result: Future[Result] = Future()
        self._unanswered.add(result)
        result.add_done_callback(self._unanswered.discard)
        call = result, (function, arguments), affinity
        if self._is_closed:
            result.cancel()
        elif self._target is None:
            self._send(*call)
        elif affinity is None:
            self._threads.submit(self._run, *call)
        else:
            in_background(self._run, *call)
        return result

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._is_closed, self._may_hand_over = True, False
            self._lock.notify_all()
        for result in self._unanswered.copy():
            result.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.forget(self._number)
        self._stack.close()

    def _run(self, result: Future[Any], work: Work, affinity: int | None) -> None:
        """Here, unless the workers have become ready while the call waited for its thread."""
        is_worth_it = self._pool.is_started or self._seconds > START_SECONDS * self.width
        try:
            if is_worth_it and self._may_hand_over:
                self._hand_over()
            with self._counted():
                if (target := self._target) is None:
                    self._send(result, work, affinity)
                    return
                (function, arguments), start = work, time.perf_counter()
                value = function(target, *arguments)
                self._seconds += time.perf_counter() - start
            set_outcome(result, value)
        except BaseException as error:
            set_outcome(result, error=error)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        with self._lock:
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._lock.notify_all()

    def _hand_over(self) -> None:
        """It waits for the workers only if they were asked for."""
        try:
            loaded = self._load()
            if loaded and (loaded.done() or self._pool.requested):
                loaded.result()
                self._target = None  # which closes any files that it holds
        except Exception as error:
            with self._lock:
                if self._may_hand_over:
                    logger.warning("Workers cannot take over (%s), so threads do the work", error)
                self._may_hand_over = False

    def _load(self) -> Future[None] | None:
        """Between calls, since one may change the target while it is being copied."""
        with self._lock:
            self._lock.wait_for(lambda: self._loaded or not (self._running and self._may_hand_over))
            if self._may_hand_over and not self._loaded:
                load = Call(Message.of(Kind.LOAD, self._number, self._target), Future())
                self._pool.load(load)
                self._loaded = load.result
        return self._loaded

    def _send(self, result: Future[Any], work: Work, affinity: int | None) -> None:
        kind = Kind.COMPUTE if affinity is None else Kind.WAIT
        message = Message.of(kind, next(_numbers), (self._number, *work))
        self._pool.submit(Call(message, result), affinity)
