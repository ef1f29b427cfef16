"""The training loop. All else that happens during a run is a hook."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from siglip_jax.train.batch import Batch
from siglip_jax.train.cluster import stop_requests
from siglip_jax.train.feed import Feed
from siglip_jax.train.objective import Metrics
from siglip_jax.train.plan import Plan
from siglip_jax.train.policies import Policies
from siglip_jax.train.state import TrainState
from siglip_jax.train.step import jit_step, memory_needs
from siglip_jax.train.throughput import step_flops


@dataclasses.dataclass
class Run:
    """Where training stands. Its arrays may still be in the making: reading one waits for it."""

    state: TrainState
    step: int = 0  # steps finished, known without asking the device
    batch_size: int | None = None  # of the last step
    step_bytes: int = 0  # of the last step: per device, as compiled
    step_flops: float = 0.0
    ending: bool = False  # no further step follows in this process


Hook = Callable[[Run, Batch, Metrics], None]


def run_steps(plan: Plan, run: Run, feed: Feed, policies: Policies, hooks: Sequence[Hook]) -> None:
    compiled: dict[Any, tuple[Any, int]] = {}
    with stop_requests() as should_stop:
        while not run.ending:
            batch, now = feed.next(run.step), plan.at(run.step)
            state = policies.before_step(run.state, batch, run.step, run.batch_size)
            kind = len(batch.images), len(batch.tokens), now.config.patch_drop
            if kind not in compiled:
                step = jit_step(now).lower(state, batch).compile()
                compiled[kind] = step, sum(memory_needs(step))
            (step, run.step_bytes), run.step_flops = compiled[kind], step_flops(now, batch)
            run.state, metrics = step(state, batch)
            run.step, run.batch_size = run.step + 1, len(batch.valid)
            run.ending = should_stop() or run.step == plan.steps
            for hook in hooks:
                hook(run, batch, metrics)
