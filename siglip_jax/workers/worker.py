"""A worker process. It lives for as long as its socket is open."""

import contextlib
import logging
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

from siglip_jax.errors import is_mistake
from siglip_jax.workers.exclusive import exclusive_lock
from siglip_jax.workers.files import SharedFile
from siglip_jax.workers.messages import Kind, Message, receive


class Worker(logging.Handler):
    def __init__(self, channel: socket.socket):
        super().__init__(logging.WARNING)
        self._channel = channel
        self._targets: dict[int, Any] = {}  # by job
        self._calls: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def run(self) -> None:
        logging.getLogger("siglip_jax").addHandler(self)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._answer(self._calls.get(), self._call)

    def emit(self, record: logging.LogRecord) -> None:
        content = record.name, record.levelno, str(record.msg), record.getMessage()
        Message.of(Kind.LOG, 0, content).send(self._channel)

    def _listen(self) -> None:
        """On a thread of its own, so that the parent's end is noticed in the middle of a call."""
        try:
            while message := receive(self._channel):
                self._accept(message)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _accept(self, message: Message) -> None:
        if message.kind == Kind.LOAD:
            self._answer(message, self._load)
        elif message.kind == Kind.FORGET:
            self._targets.pop(message.number, None)
        elif message.kind == Kind.WAIT:
            threading.Thread(target=self._answer, args=(message, self._call), daemon=True).start()
        else:
            self._calls.put(message)

    def _load(self, message: Message) -> None:
        self._targets[message.number] = message.content()

    def _call(self, message: Message) -> Any:
        job, function, arguments = message.content()
        return function(self._targets[job], *arguments)

    def _answer(self, message: Message, work: Callable[[Message], Any]) -> None:
        try:
            _outcome(message, work).send(self._channel)
        except BaseException:  # No one is left to tell; or else the parent must see this end.
            os._exit(1)


def _outcome(call: Message, work: Callable[[Message], Any]) -> Message:
    try:
        return Message.of(Kind.RESULT, call.number, work(call))
    except BaseException as error:  # A panic in a Rust library is no `Exception`.
        trace = "".join(traceback.format_exception(error))
        if not is_mistake(error):
            error.add_note(f"In a worker process:\n{trace}")
        with contextlib.suppress(Exception):  # Not every exception can be rebuilt.
            (answer := Message.of(Kind.ERROR, call.number, error)).content()
            return answer
        return Message.of(Kind.ERROR, call.number, RuntimeError(trace))


def main(channel: int, lock: int) -> None:
    exclusive_lock(SharedFile(lock))
    Worker(socket.socket(fileno=channel)).run()
