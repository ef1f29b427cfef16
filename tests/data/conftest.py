import socket

import pytest


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """TFDS and gcsfs call Google's servers unless they are kept from it."""

    def refuse(*address, **_):
        pytest.fail(f"tried to reach {address}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
