"""A progress bar on a terminal, and an occasional line in a log file."""

import contextlib
import time
from typing import Any

from rich import progress
from rich.console import Console

from siglip_jax.train.hooks.metrics_file import Row

LINE_SECONDS = 20


class ProgressBar(contextlib.AbstractContextManager):
    def __init__(self, step: int, steps: int, visible: bool):
        self._console = Console(stderr=True, quiet=not visible)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._printed = 0.0
        self._bar.start()

    def show(self, step: int, row: Row | None) -> None:
        self._bar.update(self._task, completed=step, description=_describe(row) if row else None)
        task = self._bar.tasks[0]
        is_due = task.finished or time.monotonic() > self._printed + LINE_SECONDS
        if row and self._bar.disable and is_due:
            self._printed = time.monotonic()
            left = f"  {task.time_remaining:.0f} s left" if task.time_remaining else ""
            self._console.out(f"step {step}/{task.total}  {task.description}{left}")

    def __exit__(self, *_: Any) -> None:
        self._bar.stop()


def _describe(row: Row) -> str:
    bias = f"  b {row['bias']:.2f}" if "bias" in row else ""
    rate = f"{row['pairs_per_second']:,.{0 if row['pairs_per_second'] > 100 else 1}f} pairs/s"
    return f"loss {row['loss']:.3f}  t {row['scale']:.1f}{bias}  {rate}"
