"""Saying so when training is held up by its input."""

import logging

import jax

INTERVAL_SECONDS = 5  # long enough that a slow start, or one slow batch, is no cause
WORTH_SAYING = 0.25  # of the time
REPEAT_SECONDS = 1800

logger = logging.getLogger(__name__)


class InputWatch:
    """Each host watches its own input, since a slow one holds up all."""

    def __init__(self) -> None:
        self._start: float | None = None
        self._waited, self._waits, self._pairs = 0.0, 0, 0
        self._said = -float("inf")

    def note(self, asked: float, given: float, pairs: int) -> None:
        """The times at which a batch was asked for, and at which it came."""
        if self._start is not None:  # The first always takes a while.
            self._waited += given - asked
            self._waits, self._pairs = self._waits + 1, self._pairs + pairs
            if (seconds := given - self._start) < INTERVAL_SECONDS or self._waits < 3:
                return
            if self._waited > WORTH_SAYING * seconds and given > self._said + REPEAT_SECONDS:
                self._said = given
                _warn(self._waited, seconds, self._pairs)
        self._start, self._waited, self._waits, self._pairs = given, 0.0, 0, 0


def _warn(waited: float, seconds: float, pairs: int) -> None:
    who = f"Host {jax.process_index()}" if jax.process_count() > 1 else "Training"
    logger.warning(
        f"{who} is waiting for input: for {waited:.1f} of the last {seconds:.1f} s, at "
        f"{pairs / seconds:,.0f} pairs a second. More cores, smaller pictures or faster storage "
        "would speed it up; `siglip data SOURCE --speed` measures the input alone."
    )
