"""How many cores this process has."""

import contextlib
import math
import os
import pathlib

QUOTA = pathlib.Path("/sys/fs/cgroup/cpu.max")  # a container's, which sees all the host's cores


def core_count() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
        allowed, period = map(int, QUOTA.read_text().split())
        return min(cores, math.ceil(allowed / period))
    return cores
