"""A launcher gives up on 1, and tries again on anything else."""

import errno
import socketserver
import subprocess
import sys
import threading

import pytest

from siglip_jax.cli.main import main
from siglip_jax.errors import Outage, UserError

# The Hub's client would sleep for 23 seconds between its attempts.
WITHOUT_PAUSES = """
import sys, time
from siglip_jax.cli.main import main
time.sleep = lambda seconds: None
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("error", "code", "lines"),
    [
        (UserError("a\nmistake"), 1, 1),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.csv"), 1, 1),
        (OSError(errno.ENOSPC, "No space left on device"), 1, 1),
        (OSError(errno.ESTALE, "Stale file handle"), 75, 1),
        (ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"), 75, 1),
        (Outage("host 1: no answer"), 75, 1),
        (RuntimeError("unforeseen"), 75, None),
        (ValueError("unforeseen"), 75, None),
    ],
)
def test_only_a_mistake_exits_with_1(monkeypatch, capsys, error, code, lines):
    def fail(*_):
        raise error

    monkeypatch.setattr("siglip_jax.cli.data.main", fail)
    assert main(["data", "scenes"]) == code
    printed = capsys.readouterr().err
    assert len(printed.splitlines()) == lines if lines else printed.startswith("Traceback")


def test_a_hub_that_hangs_up_is_tried_again(tmp_path):
    class HangUp(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)

    with socketserver.TCPServer(("127.0.0.1", 0), HangUp) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = "http://{}:{}".format(*hub.server_address)
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", WITHOUT_PAUSES, "eval", "some/model", "scenes"]
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 75
    assert "Hugging Face cannot give some/model now" in result.stderr
