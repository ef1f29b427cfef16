"""The hook that reads each step's metrics, a step late, so that the devices never wait for it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from siglip_jax.errors import UserError
from siglip_jax.train.hooks import bias_watch
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.loop import Run
from siglip_jax.train.hooks.metrics_file import MetricsLog, Row
from siglip_jax.train.objective import Metrics
from siglip_jax.train.plan import Plan
from siglip_jax.train.hooks.progress import ProgressBar
from siglip_jax.train.sizing.throughput import Peak

# Enough for fp16's loss scale to fall from its highest value to 1.
MAX_SKIPPED_IN_A_ROW = 30

logger = logging.getLogger(__name__)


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


class Recorder:
    def __init__(
        self,
        plan: Plan,
        feed: Feed,
        log: MetricsLog | None,
        bar: ProgressBar,
        score: Callable[[Run], dict[str, float]],
    ):
        """`log` is None on all hosts but the lead."""
        self._plan, self._feed, self._log, self._bar, self._score = plan, feed, log, bar, score
        self._peak = Peak(plan)
        self._unread: _Step | None = None
        self._running: object = None
        self._called = time.perf_counter()
        self._start_interval(self._called)

    def __call__(self, run: Run, batch: Batch, metrics: Metrics) -> None:
        config, self._running = self._plan.config, metrics["loss"]
        is_scored = config.eval_every and run.step % config.eval_every == 0
        has_row = is_scored or run.step in (1, self._plan.steps) or run.step % config.log_every == 0
        finish = _Finish(metrics["loss"]) if has_row else None
        earliest, self._called = self._called, time.perf_counter()
        self._read()
        self._unread = _Step(
            run.step, len(batch.valid), run.step_bytes, run.step_flops, metrics, finish, earliest
        )
        if is_scored and run.step < self._plan.steps:
            self._read(lambda: self._score(run))
        elif metrics["loss"].is_ready():  # type: ignore[attr-defined]
            self._read()

    def flush(self) -> None:
        """Puts every finished step on record."""
        self._read()
        if self._log:
            self._log.flush()

    def _read(self, score: Callable[[], dict[str, float]] | None = None) -> None:
        step, self._unread = self._unread, None
        if step is None:
            return
        self._check_recovering(step.number, int(step.metrics.pop("skipped_in_a_row")))
        self._pairs += step.batch_size
        self._flops += step.flops
        row = None
        if step.finish:
            values = {name: value.item() for name, value in jax.device_get(step.metrics).items()}
            finished = step.finish.time()
            # A busy host may have noticed the step before only after this one.
            started = self._started if self._started < finished else step.earliest
            row = self._row(step, values, finished - started)
            row |= {f"eval/{name}": value for name, value in (score() if score else {}).items()}
            if self._log:
                if alarm := bias_watch.alarm(self._log.rows, row, self._plan):
                    logger.warning(bias_watch.describe(alarm))
                self._log.add(row | alarm)
            self._start_interval(time.perf_counter() if score else finished)
        self._bar.show(step.number, row)

    def _check_recovering(self, step: int, skipped: int) -> None:
        nothing_learnt = skipped == self._plan.steps and self._plan.compute.dtype != "float16"
        if skipped >= MAX_SKIPPED_IN_A_ROW or nothing_learnt:
            raise UserError(
                f"steps {step - skipped + 1} to {step} were all non-finite, and none was applied: "
                "try a lower optimizer.learning_rate, in a new --workdir"
            )

    def _row(self, step: _Step, values: Row, seconds: float) -> Row:
        # The host waits for a batch while the devices are a step behind, so it has its own clock.
        waited = self._feed.seconds_waited - self._waited
        input_wait = waited / (time.perf_counter() - self._last_read)
        return {
            "step": step.number,
            "loss": values.pop("loss"),
            **values,
            "batch_size": step.batch_size,
            "memory_mib": step.memory_bytes / 2**20,
            "pairs_per_second": self._pairs / seconds,
            "mfu": self._peak.share(self._flops / seconds, self._running),
            "input_wait": input_wait,
        }

    def _start_interval(self, start: float) -> None:
        self._started, self._last_read = start, time.perf_counter()
        self._waited = self._feed.seconds_waited
        self._pairs, self._flops = 0, 0.0
