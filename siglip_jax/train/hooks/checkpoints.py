"""A run to a checkpoint and back."""

from typing import Any

import jax

from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.train.loop import Run
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState, abstract_state


def save_run(checkpoints: Checkpoints, run: Run, positions: list[Any]) -> None:
    progress = {"batch_size": run.batch_size, "positions": positions}
    checkpoints.save(run.step, run.state.weights, _named_arrays(run.state), progress)


def restore_run(checkpoints: Checkpoints, plan: Plan, step: int) -> tuple[Run, list[Any]]:
    """The run, sharded for today's devices, and where each host stood in the data."""
    shapes = abstract_state(plan)
    named = _named_arrays(shapes)
    weights, arrays, progress = checkpoints.restore(step, shapes.weights, named)
    structure = jax.tree.structure(shapes._replace(weights={}))
    state = jax.tree.unflatten(structure, map(arrays.get, named))._replace(weights=weights)
    return Run(state, step, progress["batch_size"]), progress["positions"]


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """All but the weights, flat, so that no checkpoint depends on a class of optax's."""
    leaves = jax.tree.leaves_with_path(state._replace(weights={}))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
