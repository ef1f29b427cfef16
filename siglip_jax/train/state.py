"""What one step hands to the next, and how it is made, already sharded."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from siglip_jax.models.lora import init_adapters
from siglip_jax.models.weights import Weights
from siglip_jax.sharding import on_host, table_sharding, weight_sharding
from siglip_jax.train.optimizer import optimizer_at
from siglip_jax.train.plan import Plan

SMALL_MODEL = 10_000_000  # parameters


class TrainState(NamedTuple):
    step: Array
    weights: Weights  # the model's and the objective's, trained or not
    optimizer: Any
    seed: Array  # as data, so that runs that differ only in it share their compilations
    max_log_scale: Array
    loss_scale: Array  # 1 unless the towers run in fp16
    skipped_steps: Array  # non-finite steps in all
    skipped_in_a_row: Array
    skipped_pairs: Array  # rows of padding in all, which stood for unusable records

    def with_scalar(self, name: str, value: float) -> "TrainState":
        """With a new value for t or b, unless that is not finite."""
        new = {name: place(value, self.weights[name])} if math.isfinite(value) else {}
        return self._replace(weights=self.weights | new)


def abstract_state(plan: Plan) -> TrainState:
    """Shapes, types and shardings."""
    return with_shardings(plan, jax.eval_shape(partial(_create, plan), plan.network.shapes, 0))


def create_state(plan: Plan, given: Mapping[str, Any]) -> TrainState:
    """A state at step 0 with the `given` weights, and fresh ones for the rest."""
    shapes = with_shardings(plan, plan.network.shapes)
    given = {**on_host(given), **plan.objective.lead.starting_values(given)}
    placed = {name: place(array, shapes[name]) for name, array in given.items()}
    shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract_state(plan))
    # Optimising the code that draws a small model takes a CPU far longer than running it.
    is_small = plan.chip.is_cpu and sum(s.size for s in shapes.values()) < SMALL_MODEL
    options = {"xla_backend_optimization_level": 0} if is_small else None
    create = jax.jit(partial(_create, plan), out_shardings=shardings, compiler_options=options)
    return create(placed, plan.config.seed)


def place(value: Any, like: Any) -> Array:
    """A value that every host has, as an array of the shape, type and sharding of `like`."""
    array = np.asarray(value, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda index: array[index])


def with_shardings(plan: Plan, shapes: Any) -> Any:
    """For weights by name, or a tree that holds such, as an optimiser's moments do."""

    def sharded(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        is_table = leaf.ndim == 2 and "text/tokens" in jax.tree_util.keystr(path)
        sharding = (table_sharding if is_table else weight_sharding)(plan.mesh, leaf.shape)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(sharded, shapes)


def _create(plan: Plan, given: Weights, seed: Array) -> TrainState:
    config = plan.config
    init_key, adapter_key = jax.random.split(jax.random.key(~seed))  # `seed` itself is the steps'
    weights = given if len(given) == len(plan.network.shapes) else plan.network.init(init_key)
    weights = weights | given
    if config.lora_rank:
        towers = ("text",) if config.lock_image else ("image", "text")
        weights |= init_adapters(weights, config.lora_rank, adapter_key, towers)
    weights |= plan.objective.init(plan, weights, jax.random.split(adapter_key)[0])
    return TrainState(
        step=jnp.int32(0),
        weights=weights,
        optimizer=optimizer_at(plan, jnp.int32(0))[0].init(plan.trained(weights)),
        seed=jnp.int32(seed),
        max_log_scale=jnp.maximum(weights["log_scale"], jnp.log(plan.objective.lead.MAX_SCALE)),
        loss_scale=jnp.float32(2**15 if plan.compute.dtype == "float16" else 1),
        skipped_steps=jnp.int32(0),
        skipped_in_a_row=jnp.int32(0),
        skipped_pairs=jnp.uint32(0),
    )
