"""One optimiser step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from siglip_jax.models.weights import Weights
from siglip_jax.sharding import whole_sharding
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.objectives.term import Metrics
from siglip_jax.train.optimizer import optimizer_at
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState, abstract_state

LOSS_SCALE_PERIOD = 1000  # steps between attempts at doubling fp16's loss scale
MAX_LOSS_SCALE = 2.0**24


def train_step(plan: Plan, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    grads, metrics, carried = gradients(plan, state, batch)
    before = plan.trained(state.weights)
    optimizer, schedule = optimizer_at(plan, state.step)
    updates, moments = optimizer.update(grads, state.optimizer, before, value=metrics["loss"])
    after = optax.apply_updates(before, updates)
    if "log_scale" in after:
        after["log_scale"] = jnp.minimum(after["log_scale"], state.max_log_scale)

    gradient_norm, weight_norm = optax.tree.norm(grads), optax.tree.norm(after)
    checked = metrics["loss"], gradient_norm, weight_norm, *carried.values()
    finite = jnp.stack([jnp.isfinite(array).all() for array in checked]).all()
    kept = {name: state.weights[name] for name in after | carried}, state.optimizer
    after, moments = optax.tree.where(finite, (after | carried, moments), kept)
    state = state._replace(
        step=state.step + 1,
        weights=state.weights | after,
        optimizer=moments,
        skipped_steps=state.skipped_steps + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
        skipped_pairs=state.skipped_pairs + (~batch.valid).sum(dtype=jnp.uint32),
    )
    if plan.compute.dtype == "float16":
        metrics["loss_scale"] = state.loss_scale
        state = state._replace(loss_scale=_next_loss_scale(state, finite))
    return state, metrics | schedule | {
        "gradient_norm": gradient_norm,
        "weight_norm": weight_norm,
        "skipped_steps": state.skipped_steps,
        "skipped_in_a_row": state.skipped_in_a_row,
        "skipped_pairs": state.skipped_pairs,
    }


def gradients(plan: Plan, state: TrainState, batch: Batch) -> tuple[Weights, Metrics, Weights]:
    """Also what to log, and new values for weights that are not trained, such as running means."""

    def scaled_loss(trained: Weights) -> tuple[Array, list[Any]]:
        changed = state._replace(weights=state.weights | trained)
        loss, *rest = plan.objective.loss(plan, changed, batch)
        return loss * state.loss_scale, rest

    scaled, (metrics, carried) = jax.grad(scaled_loss, has_aux=True)(plan.trained(state.weights))
    return optax.tree.scale(1 / state.loss_scale, scaled), metrics, carried


def jit_step(plan: Plan) -> Any:
    """`train_step(state, batch)`, writing each new state over the old."""
    shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract_state(plan))
    return jax.jit(
        functools.partial(train_step, plan),
        out_shardings=(shardings, whole_sharding(plan.mesh)),
        donate_argnums=0,
    )


def memory_needs(compiled_step: Any) -> tuple[int, int]:
    """Bytes on each device: for the state and a batch, and for activations and gradients."""
    memory = compiled_step.memory_analysis()
    return memory.argument_size_in_bytes, memory.temp_size_in_bytes


def _next_loss_scale(state: TrainState, finite: Array) -> Array:
    growth = jnp.where(state.step % LOSS_SCALE_PERIOD == 0, 2, 1)
    return jnp.clip(state.loss_scale * jnp.where(finite, growth, 0.5), 1, MAX_LOSS_SCALE)
