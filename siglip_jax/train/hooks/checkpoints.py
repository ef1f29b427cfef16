"""Saving a run at intervals and at its end, and restoring it."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from siglip_jax.checkpoints.integrity import DamagedCheckpoint
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.errors import UserError
from siglip_jax.train.feed.feed import Feed
from siglip_jax.train.hooks.hook import Hook, Run
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState, abstract_state

logger = logging.getLogger(__name__)


class Checkpointer(Hook):
    """It comes last, since any other hook may end the run."""

    def __init__(self, checkpoints: Checkpoints, feed: Feed, check_lock: Callable[[], None] | None):
        self._checkpoints, self._feed, self._check_lock = checkpoints, feed, check_lock
        self._saved = 0

    def after_step(self, run: Run) -> None:
        if run.ending or run.step % run.plan.config.checkpoint_every == 0:
            self.save(run)

    def save(self, run: Run) -> None:
        """Unless this step has been saved already."""
        if run.batch and run.step != self._saved:
            if self._check_lock:
                self._check_lock()
            for hook in run.hooks:
                hook.flush(run)
            run.state = run.plan.objective.lead.before_saving(run.plan, run.state, run.batch)
            progress = {"batch_size": run.batch_size, "positions": self._feed.positions()}
            self._checkpoints.save(run.step, run.state.weights, _named_arrays(run.state), progress)
            self._saved = run.step
        if run.ending:
            self._checkpoints.wait()  # here, where signals are still put off
            logger.info("Saved at step %d", run.step)


def restore(checkpoints: Checkpoints, plan: Plan, step: int) -> tuple[TrainState, dict[str, Any]]:
    """The state, sharded for today's devices; and the last batch size and the data's positions."""
    shapes = abstract_state(plan)
    named = _named_arrays(shapes)
    try:
        weights, arrays, progress = checkpoints.restore(step, shapes.weights, named)
    except DamagedCheckpoint as error:  # The launch has just read it, and found it sound.
        raise UserError(
            f"the checkpoint of step {step} has the arrays of another kind of optimiser, model or "
            "term: use another workdir"
        ) from error
    structure = jax.tree.structure(shapes._replace(weights={}))
    return jax.tree.unflatten(structure, map(arrays.get, named))._replace(weights=weights), progress


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """All but the weights, flat, so that no checkpoint depends on a class of optax's."""
    leaves = jax.tree.leaves_with_path(state._replace(weights={}))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
