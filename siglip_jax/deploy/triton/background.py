"""A server for the length of a `with` block, as tests and benchmarks want one."""

import contextlib
import http.client
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from siglip_jax.errors import UserError
from siglip_jax.processes.children import child_process

HOST = "127.0.0.1"
START_SECONDS = 300  # to load the models


class Server(NamedTuple):
    """Its process, and each of its services as host:port."""

    pid: int
    http: str
    grpc: str
    metrics: str


@contextlib.contextmanager
def running_server(repository: os.PathLike[str] | str, *options: str) -> Iterator[Server]:
    """Runs `python -m siglip_jax.deploy.triton` on free ports, and yields once it is ready."""
    ports = _free_ports("http", "grpc", "metrics")
    command = [sys.executable, "-m", "siglip_jax.deploy.triton", os.fspath(repository), *options]
    command += [f"--{protocol}-port={port}" for protocol, port in ports.items()]
    deadline = time.monotonic() + START_SECONDS
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        child_process(command, stdout=log, stderr=log) as process,
    ):
        while not _is_ready(ports["http"]):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise UserError(f"Triton did not start:\n{log.read()}")
            time.sleep(0.1)
        yield Server(process.pid, *(f"{HOST}:{port}" for port in ports.values()))


def _free_ports(*names: str) -> dict[str, int]:
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        return {
            name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
            for name in names
        }


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False
