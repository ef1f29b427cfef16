"""What a run would need, found by compiling its step. No data is read and no weights are made."""

from typing import Any, NamedTuple

from siglip_jax.checkpoints.formats import read_spec, refuse_export
from siglip_jax.sharding import training_mesh
from siglip_jax.train.batch import abstract_batch
from siglip_jax.train.cluster import join_cluster
from siglip_jax.train.config import TrainConfig
from siglip_jax.train.image_cache import may_cache
from siglip_jax.train.model_choice import model_config
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import abstract_state
from siglip_jax.train.step import jit_step, memory_needs
from siglip_jax.train.throughput import step_flops


class Needs(NamedTuple):
    devices: int
    parameters: int
    trained_parameters: int
    step_flops: float
    resident_bytes: int  # per device: weights, optimiser state and a batch
    working_bytes: int  # per device: activations and gradients


def dry_run(config: TrainConfig) -> Needs:
    join_cluster(config.cluster)
    if config.init:
        refuse_export(config.init)
    model = model_config(config, read_spec(config.init).config if config.init else None)
    plan = Plan(config, model, training_mesh(config.compute.fsdp), cached_images=may_cache(config))
    state = abstract_state(plan)
    teacher_width = (
        read_spec(str(config.loss.teacher)).config.width if config.loss.distils else None
    )
    batch = abstract_batch(plan, teacher_width)
    step = jit_step(plan).lower(state, batch).compile()
    resident, working = memory_needs(step)
    return Needs(
        devices=plan.mesh.size,
        parameters=_count(state.weights),
        trained_parameters=_count(plan.trained(state.weights)),
        step_flops=step_flops(plan, batch),
        resident_bytes=resident,
        working_bytes=working,
    )


def _count(weights: dict[str, Any]) -> int:
    return sum(array.size for array in weights.values())
