"""Waiting for a bucket that does not answer."""

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

from siglip_jax.errors import Outage, UserError

T = TypeVar("T")

RETRY_SECONDS = 15 * 60  # as long as TensorStore, which copies the checkpoints' arrays, tries
MAX_PAUSE_SECONDS = 4.0
WARNING_SECONDS = 60
TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501}  # 501: the server never does that

logger = logging.getLogger(__name__)
_last_warning = -float("inf")


class EmptyFile(OSError):
    """What a bucket says when it is asked for the first bytes of a file that has none."""


class Unusable(UserError):
    """A store's client or credentials are missing or wrong. That is no fault of one file."""


class Fault(NamedTuple):
    """Why a request failed, in the same terms for every store."""

    reason: str
    status: int | None  # HTTP's, or the one that says the same
    transient: bool

    @classmethod
    def of(cls, error: Exception, status: int | None = None) -> Self:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, FileNotFoundError | PermissionError):
            status = status or (404 if isinstance(error, FileNotFoundError) else 403)
        transient = status in TRANSIENT_STATUSES or isinstance(
            error, ConnectionError | TimeoutError
        )
        return cls(reason, status, transient)


def with_retries(url: str, request: Callable[[], T], diagnose: Callable[[Exception], Fault]) -> T:
    """`request()`, again and again while the fault is transient.

    Any other fault is an `OSError` that names `url`, as a disk's would.
    """
    start, pause = time.monotonic(), 0.25
    while True:
        try:
            return request()
        except Exception as error:
            fault = diagnose(error)
            if not fault.transient:
                raise _as_on_a_disk(fault, url) from error
            reason = f"HTTP {fault.status}" if fault.status else fault.reason
            if (waited := time.monotonic() - start) > RETRY_SECONDS:
                raise Outage(f"{url} has not answered for {waited:.0f} s ({reason})") from error
        _warn(url, reason)
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, MAX_PAUSE_SECONDS)


def _as_on_a_disk(fault: Fault, url: str) -> OSError:
    if fault.status in (404, 412):  # 412: the version that was asked for is gone
        return FileNotFoundError(errno.ENOENT, "No such file or bucket", url)
    if fault.status == 416:
        return EmptyFile(url)
    if fault.status in (401, 403):
        return PermissionError(errno.EACCES, f"Access denied ({fault.reason})", url)
    return OSError(errno.EINVAL, fault.reason, url)


def _warn(url: str, reason: str) -> None:
    """Once in a while, however many threads are waiting."""
    global _last_warning
    if time.monotonic() > _last_warning + WARNING_SECONDS:
        _last_warning = time.monotonic()
        minutes = RETRY_SECONDS / 60
        logger.warning("%s does not answer (%s); trying for up to %.0f min", url, reason, minutes)
