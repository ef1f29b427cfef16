"""What a run would need, found by compiling its programs. No data is read, no weights are made."""

import collections
import contextlib
import math
from typing import Any, NamedTuple

import jax

from siglip_jax.checkpoints.formats import read_spec, refuse_export
from siglip_jax.hardware import local_chip
from siglip_jax.inference.batching import rows_per_device
from siglip_jax.inference.runtime import TOWERS, Tower, example_input
from siglip_jax.models.config import ModelConfig
from siglip_jax.sharding import row_sharding, training_mesh
from siglip_jax.target import Target
from siglip_jax.train.cluster import join_cluster
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.feed.batch import abstract_batch
from siglip_jax.train.feed.image_cache import may_cache
from siglip_jax.train.networks.choice import model_config
from siglip_jax.train.networks.mesh_model import run_tower, static_arguments
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives.objective import Objective
from siglip_jax.train.plan import Plan
from siglip_jax.train.sizing.collectives import Transfer, transfers
from siglip_jax.train.sizing.throughput import step_flops
from siglip_jax.train.state import abstract_state, with_shardings
from siglip_jax.train.step import jit_step, memory_needs


class Compiled(NamedTuple):
    """What only a compiler knows. Bytes are per device, beside the resident ones."""

    step_bytes: int  # activations and gradients
    evaluation_bytes: int  # never needed at the same time as a step's
    transfers: collections.Counter[Transfer]  # of one step


class Needs(NamedTuple):
    plan: Plan
    parameters: int
    trained_parameters: int
    step_flops: float
    fused_attention: bool
    resident_bytes: int  # per device: weights, optimiser state, any teacher, and a batch
    compiled: Compiled | None = None  # None without a compiler, or if it refused
    refusal: str | None = None  # A TPU's compiler stops at a program that does not fit.


def dry_run(config: TrainConfig, target: Target | None = None) -> Needs:
    """For `target`, or else for the devices at hand."""
    if target is None:
        join_cluster(config.cluster)
    if config.init:
        refuse_export(config.init)
    model = model_config(config, read_spec(config.init).config if config.init else None)
    plan = plan_for(config, model, target)
    state, batch = abstract_state(plan), abstract_batch(plan, model)
    extras = {name: term.abstract_extra(plan, batch) for name, term in plan.objective.terms.items()}
    batch = batch._replace(extras={name: extra for name, (extra, _) in extras.items()})
    kept = with_shardings(plan, [arrays for _, arrays in extras.values()])
    step = lower_step(plan, batch, target)
    needs = Needs(
        plan=plan,
        parameters=_count(state.weights),
        trained_parameters=_count(plan.trained(state.weights)),
        step_flops=step_flops(plan, batch),
        fused_attention="__cudnn$fmha" in step.as_text(),
        resident_bytes=_bytes_per_device((state, batch, kept)),
    )
    steps = [step]
    if config.patch_drop and config.unmasked_finish:
        steps.append(lower_step(plan.at(plan.steps), batch, target))
    towers = [_lower_tower(plan, model, tower, state.weights) for tower in TOWERS]
    if target and not target.can_compile:
        return needs
    try:
        return needs._replace(compiled=_compile(steps, towers, target))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return needs._replace(refusal=str(error).partition("\n")[0])


def plan_for(config: TrainConfig, model: ModelConfig, target: Target | None) -> Plan:
    chip, devices = (target.chip, target.devices) if target else (local_chip(), None)
    mesh = training_mesh(config.compute.fsdp, devices)
    objective = Objective(config.loss.terms(config.objective))
    cached = may_cache(config, model.width, pictures=0)
    return Plan(config, Towers(model), objective, mesh, chip, cached_images=cached)


def lower_step(plan: Plan, batch: Any, target: Target | None) -> jax.stages.Lowered:
    with target.tracing() if target else contextlib.nullcontext():
        return _lower(jit_step(plan).trace(abstract_state(plan), batch), plan)


def _lower_tower(
    plan: Plan, model: ModelConfig, tower: Tower, weights: dict[str, Any]
) -> tuple[jax.stages.Lowered, jax.ShapeDtypeStruct]:
    """The program that an evaluation runs, and its largest batch."""
    row = example_input(model, tower)
    shape = plan.mesh.size * rows_per_device(model, tower, plan.chip), *row.shape
    inputs = jax.ShapeDtypeStruct(shape, row.dtype, sharding=row_sharding(plan.mesh))
    return _lower(run_tower.trace(*static_arguments(plan), tower, weights, inputs), plan), inputs


def _lower(traced: jax.stages.Traced, plan: Plan) -> jax.stages.Lowered:
    return traced.lower(lowering_platforms=None if plan.chip.at_hand else (plan.chip.platform,))


def _compile(
    steps: list[jax.stages.Lowered],
    towers: list[tuple[jax.stages.Lowered, jax.ShapeDtypeStruct]],
    target: Target | None,
) -> Compiled:
    options = target.compiler_options if target else None
    compiled = [step.compile(options) for step in steps]
    evaluation = [
        memory_needs(program.compile(options))[1] + _bytes_per_device(inputs)
        for program, inputs in towers
    ]
    return Compiled(
        max(memory_needs(step)[1] for step in compiled),
        max(evaluation),
        transfers(compiled[0].as_text() or ""),
    )


def _count(weights: dict[str, Any]) -> int:
    return sum(array.size for array in weights.values())


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )
