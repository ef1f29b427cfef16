"""The messages between Triton and a siglip_jax worker, and Triton's end of their pipe.

Every repository has a copy of this file, so it imports nothing from siglip_jax, and workers must go
on understanding each FORMAT_VERSION. A message is a JSON header, then the blobs that it announces.
"""

import json
import math
import os
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 1
WORKER = "siglip_jax.deploy.triton.worker"

Answer = dict[str, np.ndarray] | str  # float32 outputs by name, or why the request was refused


class Request(NamedTuple):
    inputs: dict[str, np.ndarray]  # of `bytes` objects
    outputs: list[str]
    parameters: dict[str, Any] | None  # None if they could not be read


class Worker:
    """A process that serves the model in `folder`. `args` are those of Triton's `initialize`.

    Attributes:
        counters: The description of each metric that it counts.
    """

    def __init__(self, folder: Path, args: dict[str, str], python: str | None = None):
        self._python = python or os.environ.get("SIGLIP_PYTHON", "python3")
        self._handshake = {"format_version": FORMAT_VERSION, "folder": str(folder), "args": args}
        self._start()

    def ask(self, requests: list[Request]) -> tuple[list[Answer], dict[str, int]]:
        """An answer to each request, and how much each counter has risen."""
        if self._process.poll() is not None:
            self.close()
            self._start()
        try:
            send_requests(self._pipe, requests)
            return receive_answers(self._pipe)
        except (EOFError, OSError):
            raise RuntimeError(f"the worker stopped with status {self.close()}; retry") from None

    def close(self) -> int:
        self._pipe.close()  # at which the worker ends, as it does if Triton is killed
        return self._process.wait()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        # -P: never import from the current folder.
        command = [self._python, "-P", "-m", WORKER, str(theirs.fileno())]
        try:
            with theirs:  # in a session of its own it misses Ctrl-C, and finishes its requests
                self._process = Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
            send(self._pipe, self._handshake)
            reply = receive(self._pipe)
        except (EOFError, OSError):
            advice = "set SIGLIP_PYTHON to a Python that has siglip_jax"
            raise RuntimeError(f"{self._python} could not start the worker; {advice}") from None
        if "error" in reply:
            self.close()
            raise RuntimeError(reply["error"])
        self.counters: dict[str, str] = reply["counters"]


def send(pipe: Connection, header: Any, *blobs: bytes) -> None:
    for blob in (json.dumps(header).encode(), *blobs):
        pipe.send_bytes(blob)


def receive(pipe: Connection) -> Any:
    return json.loads(pipe.recv_bytes())


def send_requests(pipe: Connection, requests: list[Request]) -> None:
    headers = [request._asdict() | {"inputs": _shapes(request.inputs)} for request in requests]
    tensors = [tensor for request in requests for tensor in request.inputs.values()]
    send(pipe, headers, *(item for tensor in tensors for item in tensor.flat))


def receive_requests(pipe: Connection) -> list[Request]:
    def tensor(shape: list[int]) -> np.ndarray:
        return np.array([pipe.recv_bytes() for _ in range(math.prod(shape))], object).reshape(shape)

    return [
        Request(**header | {"inputs": {name: tensor(s) for name, s in header["inputs"].items()}})
        for header in receive(pipe)
    ]


def send_answers(pipe: Connection, answers: list[Answer], counts: dict[str, int]) -> None:
    headers = [answer if isinstance(answer, str) else _shapes(answer) for answer in answers]
    tensors = [t for answer in answers if not isinstance(answer, str) for t in answer.values()]
    send(pipe, {"answers": headers, "counts": counts}, *(t.tobytes() for t in tensors))


def receive_answers(pipe: Connection) -> tuple[list[Answer], dict[str, int]]:
    def tensor(shape: list[int]) -> np.ndarray:
        return np.frombuffer(pipe.recv_bytes(), np.float32).reshape(shape)

    message = receive(pipe)
    return [
        header if isinstance(header, str) else {name: tensor(s) for name, s in header.items()}
        for header in message["answers"]
    ], message["counts"]


def _shapes(tensors: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}
