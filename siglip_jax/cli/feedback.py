"""Talking to the terminal: progress, warnings, users' own text, and refused arguments."""

import argparse
import contextlib
import functools
import io
import logging
import re
import sys
import warnings
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(doing: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar, which only a terminal shows."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield functools.partial(bar.advance, bar.add_task(doing, total=total))


@contextlib.contextmanager
def show_progress_messages() -> Iterator[None]:
    """The library's own log goes to standard error, as plain lines."""
    logger = logging.getLogger("siglip_jax")
    logger.handlers, logger.propagate = [_PlainLines()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").addFilter(_is_not_raised_anyway)
    _silence_abandoned_writes()
    try:
        yield
    finally:  # A thread that is still at work must not speak after the command's error.
        logger.handlers, logger.propagate = [logging.NullHandler()], True
        logger.setLevel(logging.NOTSET)


class _PlainLines(logging.Handler):
    """Says only once how a source was read, however many runs or trainers open it."""

    def __init__(self) -> None:
        super().__init__()
        self._readings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if (words := line.strip()).startswith("Reading "):
            if words in self._readings:
                return
            self._readings.add(words)
        warn(line)


def survive_closed_stderr() -> None:
    """A trainer must still save when its terminal is closed, or Ctrl-C has ended its `tee`."""

    class IgnoresErrors(io.FileIO):
        def write(self, data: Any) -> int:
            try:
                return super().write(data)
            except OSError:
                return len(data)

    if sys.stderr:
        raw = io.BufferedWriter(IgnoresErrors(sys.stderr.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(
            raw, sys.stderr.encoding, "backslashreplace", line_buffering=True
        )


def _is_not_raised_anyway(record: logging.LogRecord) -> bool:
    """Orbax logs a failed save's error in each of its threads, and then raises it too."""
    return not (record.exc_info and record.levelno == logging.ERROR)


def _silence_abandoned_writes() -> None:
    """When one write of a checkpoint fails, Orbax drops the coroutines of all the others.

    Each complains in its own way, by how far it had come, and would bury the error itself.
    """

    def report_others(event: "sys.UnraisableHookArgs") -> None:
        in_coroutine = isinstance(event.object, Coroutine | AsyncGenerator)
        if not in_coroutine and str(event.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(event)

    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    sys.unraisablehook = report_others


def warn(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # in one piece, since other threads write too


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that a terminal obeys none."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
