"""The hook that captures a profiler trace."""

import contextlib

import jax

from siglip_jax.storage import Path
from siglip_jax.storage.writing import staged
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.loop import Run
from siglip_jax.train.objective import Metrics

SETTLING_STEPS = 2  # Compilation and an empty input queue would dominate these.


class Profiler:
    def __init__(self, folder: Path, first_step: int, steps: int):
        self._folder = folder
        self._start = first_step + SETTLING_STEPS
        self._stop = self._start + steps
        self._tracing = False
        self._trace = contextlib.ExitStack()

    def __call__(self, run: Run, batch: Batch, metrics: Metrics) -> None:
        wanted = self._start <= run.step < self._stop and not run.ending
        if wanted == self._tracing:
            return
        jax.block_until_ready(run.state)
        if wanted:
            local = self._trace.enter_context(staged(self._folder))
            self._trace.enter_context(jax.profiler.trace(str(local)))
        else:
            self._trace.close()
        self._tracing = wanted
