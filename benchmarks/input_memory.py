"""The memory of a process and its workers. It needs only the standard library, and Linux."""

import os
from pathlib import Path


def _kilobytes(path: str, key: str) -> int:
    line = next(line for line in Path(path).read_text().splitlines() if line.startswith(f"{key}:"))
    return int(line.split()[1])


SHARED_BEFORE = _kilobytes("/proc/meminfo", "Shmem")


def megabytes() -> float:
    """Now. Shared memory is counted once, and also where no process has it mapped."""
    lists = Path("/proc/self/task").glob("*/children")
    processes = [os.getpid(), *(child for one in lists for child in one.read_text().split())]
    rollups = [f"/proc/{process}/smaps_rollup" for process in processes]
    own = sum(_kilobytes(path, "Pss") - _kilobytes(path, "Pss_Shmem") for path in rollups)
    return (own + _kilobytes("/proc/meminfo", "Shmem") - SHARED_BEFORE) * 1024 / 1e6
