"""A progress bar on a terminal, and an occasional line in a log file."""

import time

from rich import progress
from rich.console import Console

from siglip_jax.train.hooks.hook import Hook, Row, Run

LINE_SECONDS = 20


class ProgressBar(Hook):
    lead_host_only = True

    def start(self, run: Run) -> None:
        self._console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=run.plan.steps, completed=run.step)
        self._printed = 0.0
        self._bar.start()

    def after_step(self, run: Run) -> None:
        self._bar.update(self._task, completed=run.step)

    def on_log(self, run: Run, row: Row) -> None:
        self._bar.update(self._task, description=_describe(row))
        step, task = row["step"], self._bar.tasks[0]
        is_due = step == task.total or time.monotonic() > self._printed + LINE_SECONDS
        if self._bar.disable and is_due:
            self._printed = time.monotonic()
            seconds = task.time_remaining if step < run.plan.steps else None
            left = f"  {seconds:.0f} s left" if seconds else ""
            self._console.out(f"step {step}/{task.total}  {task.description}{left}")

    def flush(self, run: Run) -> None:
        if run.ending:
            self.close()

    def close(self) -> None:
        self._bar.stop()


def _describe(row: Row) -> str:
    bias = f"  b {row['bias']:.2f}" if "bias" in row else ""
    rate = f"{row['pairs_per_second']:,.{0 if row['pairs_per_second'] > 100 else 1}f} pairs/s"
    return f"loss {row['loss']:.3f}  t {row['scale']:.1f}{bias}  {rate}"
