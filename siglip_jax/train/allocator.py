"""Keeping a CPU step's working memory between steps."""

import ctypes
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    """By default glibc hands each step's buffers back to the system, and the next step pays a
    page fault for every 4 kB of them: up to a third of a small model's time. This lasts for the
    process, and does not reach a worker thread's buffers of more than 64 MB."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)  # never
        libc.mallopt(M_TOP_PAD, 64 << 20)  # nor drop a thread's whole heap when it is empty
