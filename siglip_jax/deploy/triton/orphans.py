"""Ending a worker, and the Triton stub that started it, once the server has been killed.

A worker ends when its stub closes their pipe. But a stub that loses its server hangs in its own
shutdown, and would keep the worker's model in memory for ever.
"""

import os
import signal
import time
from pathlib import Path

SERVER_PID = "SIGLIP_SERVER_PID"  # the variable in which the launcher leaves it
POLL_SECONDS = 0.5


def end_with(server: int) -> None:
    while _status(server).get("State", "Z")[0] != "Z":  # A zombie only waits to be reaped.
        time.sleep(POLL_SECONDS)
    parent = os.getppid()
    if _status(parent).get("Name", "").startswith("triton_python"):
        os.kill(parent, signal.SIGKILL)
    os._exit(0)


def _status(pid: int) -> dict[str, str]:
    """Empty if there is no such process."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return dict(line.partition(":\t")[::2] for line in lines)
