"""Reading each step's metrics, a step late so that no device waits, and making the logged rows."""

import contextlib
import threading
import time
from typing import NamedTuple

import jax

from siglip_jax.errors import UserError
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.hooks.hook import Hook, Row, Run
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives.term import Metrics
from siglip_jax.train.sizing.throughput import Peak

# Enough for fp16's loss scale to fall from its highest value to 1.
MAX_SKIPPED_IN_A_ROW = 30


class _Finish:
    """When the devices finished a step. By the time that it is read, they may be deep in the next,
    which would then seem to have taken no time."""

    def __init__(self, result: jax.Array):
        self._noted: float | None = None
        if result.is_ready():  # type: ignore[attr-defined]
            self._noted = time.perf_counter()
        else:
            threading.Thread(target=self._wait, args=[result], daemon=True).start()

    def time(self) -> float:
        """Of a step that is known to be over."""
        return self._noted or time.perf_counter()

    def _wait(self, result: jax.Array) -> None:
        with contextlib.suppress(RuntimeError):  # The step's failure is raised when it is read.
            result.block_until_ready()
            self._noted = time.perf_counter()


class _Step(NamedTuple):
    number: int
    batch_size: int
    memory_bytes: int
    flops: float
    metrics: Metrics
    finish: _Finish | None  # of a step that gets a row
    earliest: float  # a time before it can have begun


class Recorder(Hook):
    """It comes first among the hooks, so that the others find a row as soon as there is one."""

    def __init__(self, feed: Feed, waits_for_each_step: bool = False):
        self._feed, self._waits = feed, waits_for_each_step
        self._last: _Step | None = None
        self._is_read = True

    def start(self, run: Run) -> None:
        self._peak = Peak(run.plan) if isinstance(run.plan.network, Towers) else None
        self._called = time.perf_counter()
        self._start_interval(self._called)

    def after_step(self, run: Run) -> None:
        plan, loss = run.plan, run.metrics["loss"]
        is_scored = plan.evaluates_at(run.step)
        has_row = is_scored or run.step in (1, plan.steps) or run.step % plan.config.log_every == 0
        finish = _Finish(loss) if has_row else None
        earliest, self._called = self._called, time.perf_counter()
        self._read_last(run)
        size, memory, flops = run.batch_size or 0, run.step_bytes, run.step_flops
        self._last = _Step(run.step, size, memory, flops, run.metrics, finish, earliest)
        self._is_read = False
        # An evaluation must come now, before the next step writes over the weights.
        if self._waits or is_scored or loss.is_ready():  # type: ignore[attr-defined]
            self._read_last(run)

    def flush(self, run: Run) -> None:
        self._read_last(run)
        if run.stopped_early and self._last and not self._last.finish:  # The last step has a row.
            self._log(run, self._last)

    def _read_last(self, run: Run) -> None:
        """Waits for the last step, and logs it if it is due."""
        if (step := self._last) is None or self._is_read:
            return
        self._is_read = True
        _check_recovering(run, step.number, int(step.metrics["skipped_in_a_row"]))
        self._pairs += step.batch_size
        self._flops += step.flops
        if step.finish:
            self._log(run, step)

    def _log(self, run: Run, step: _Step) -> None:
        row: Row = {"step": step.number, "loss": None} | as_numbers(step.metrics)
        finished = step.finish.time() if step.finish else time.perf_counter()
        # A busy host may have noticed the step before only after this one.
        seconds = finished - (self._started if self._started < finished else step.earliest)
        # The host waits for a batch while the devices are a step behind, so it has its own clock.
        input_wait = (self._feed.seconds_waited - self._waited) / (time.perf_counter() - self._read)
        row |= {"batch_size": step.batch_size, "memory_mib": step.memory_bytes / 2**20}
        row |= {"pairs_per_second": self._pairs / seconds, "input_wait": input_wait}
        if self._peak:
            row["mfu"] = self._peak.utilisation(self._flops / seconds, run.metrics["loss"])
        run.log(row)
        was_scored = any(name.startswith("eval/") for name in row)
        self._start_interval(time.perf_counter() if was_scored else finished)

    def _start_interval(self, start: float) -> None:
        self._started, self._read = start, time.perf_counter()
        self._waited = self._feed.seconds_waited
        self._pairs, self._flops = 0, 0.0


def as_numbers(metrics: Metrics) -> Row:
    shown = {name: value for name, value in metrics.items() if name != "skipped_in_a_row"}
    return {name: value.item() for name, value in jax.device_get(shown).items()}


def _check_recovering(run: Run, step: int, skipped: int) -> None:
    nothing_learnt = skipped == run.plan.steps and run.plan.compute.dtype != "float16"
    if skipped >= MAX_SKIPPED_IN_A_ROW or nothing_learnt:
        raise UserError(
            f"steps {step - skipped + 1} to {step} were all non-finite, and none was applied: "
            "try a lower optimizer.learning_rate, in a new --workdir"
        )
