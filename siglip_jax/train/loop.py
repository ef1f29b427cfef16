"""The training loop. All else that happens during a run is a hook."""

from typing import Any

import jax

from siglip_jax.train.cluster import stop_requests
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.hooks.hook import Run
from siglip_jax.train.sizing.throughput import step_flops
from siglip_jax.train.step import jit_step, memory_needs


def run_steps(run: Run, feed: Feed) -> None:
    compiled: dict[Any, tuple[Any, int, float]] = {}
    with stop_requests() as should_stop:
        while not run.ending:
            batch, plan = feed.next(run.step), run.plan.at(run.step)
            state = plan.objective.lead.before_step(
                run.plan, run.state, batch, run.step, run.batch_size
            )
            kind = plan.config.patch_drop, *(array.shape for array in jax.tree.leaves(batch))
            if kind not in compiled:
                step = jit_step(plan).lower(state, batch).compile()
                compiled[kind] = step, sum(memory_needs(step)), step_flops(plan, batch)
            step, run.step_bytes, run.step_flops = compiled[kind]
            run.state, run.metrics = step(state, batch)
            run.step, run.batch, run.batch_size = run.step + 1, batch, len(batch.valid)
            run.ending = should_stop() or run.step == plan.steps
            for hook in run.hooks:
                if hook.after_step(run):
                    run.ending = run.stopped_early = True
    if run.failure:
        raise run.failure
