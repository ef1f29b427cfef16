"""The hook that captures a profiler trace."""

import contextlib

import jax

from siglip_jax.storage.writing import staged
from siglip_jax.train.hooks.hook import Hook, Run

WARM_UP_STEPS = 2  # Compilation and an empty input queue would dominate these.


class Profiler(Hook):
    def start(self, run: Run) -> None:
        first = run.step + WARM_UP_STEPS
        self._steps = range(first, first + run.plan.config.profile_steps)
        self._tracing, self._trace = False, contextlib.ExitStack()

    def after_step(self, run: Run) -> None:
        wanted = run.step in self._steps and not run.ending
        if wanted == self._tracing:
            return
        jax.block_until_ready(run.state)
        if wanted:
            local = self._trace.enter_context(staged(run.folder.tensorboard))
            self._trace.enter_context(jax.profiler.trace(str(local)))
        else:
            self._trace.close()
        self._tracing = wanted

    def close(self) -> None:
        self._trace.close()
