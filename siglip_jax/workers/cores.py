"""How many cores this process has."""

import contextlib
import math
import os
import pathlib

# A container sees all the host's cores. Its quota and period are here, in cgroups 2 and in 1.
CGROUP = pathlib.Path("/sys/fs/cgroup")
QUOTAS = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def core_count() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for names in QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            allowed, period = map(int, " ".join((CGROUP / n).read_text() for n in names).split())
            return min(cores, math.ceil(allowed / period)) if allowed > 0 else cores
    return cores
