"""What the losses on logits t·x·y + b have in common: where t starts, and how it changes."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.errors import require
from siglip_jax.losses import calibrate_bias, dynamic_temperature
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.forward import embed, pairing, step_key
from siglip_jax.train.objectives.term import Term
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState

Values = dict[str, float]  # for "log_scale" or "bias"


@dataclass(frozen=True, kw_only=True)
class Contrastive(Term):
    """A term that can take charge of the model's t and b. Only one term of an objective does."""

    DEFAULT_SCALE: ClassVar[float] = 10.0
    MAX_SCALE: ClassVar[float] = 10_000.0  # The released models have t near 117.

    scale: float | Literal["teacher"] | None = None  # the first t; by default the model's own
    scale_policy: Literal["learned", "frozen", "dynamic"] = "learned"
    policy_every: int = 1000  # steps between updates of a dynamic t, and between resets of b
    teacher: str | None = None  # a MODEL to take t or b from

    def __post_init__(self) -> None:
        super().__post_init__()
        is_positive = not isinstance(self.scale, int | float) or 0 < self.scale < math.inf
        require(is_positive, "loss.scale must be positive")
        require(self.policy_every > 0, "loss.policy_every must be positive")
        require(self.teacher or "teacher" not in vars(self).values(), "loss.teacher is not set")

    def learns(self, name: str) -> bool:
        """Whether the optimiser trains "log_scale", or "bias"."""
        return name == "bias" or self.scale_policy == "learned"

    def starting_values(self, given: Mapping[str, Any]) -> Values:
        """`given` are the weights that come with the starting model."""
        if self.scale == "teacher":
            return self._teachers("log_scale")
        if self.scale is None and "log_scale" in given:
            return {}
        return {"log_scale": math.log(self.scale or self.DEFAULT_SCALE)}

    def before_step(
        self, plan: Plan, state: TrainState, batch: Batch, step: int, last_size: int | None
    ) -> TrainState:
        """`step` steps are finished, and the last had a batch of `last_size`."""
        if self.scale_policy != "dynamic" or step % self.policy_every:
            return state
        return state.with_scalar("log_scale", -math.log(_temperature(plan, state, batch)))

    def before_saving(self, plan: Plan, state: TrainState, batch: Batch) -> TrainState:
        return state

    def resets_before(self, step: int) -> int:
        """How often t or b has been set from outside the optimiser, which is no cause for alarm."""
        return step // self.policy_every if self.scale_policy == "dynamic" else 0

    def _teachers(self, name: str) -> Values:
        # Imported here, since the step runs without its libraries.
        from siglip_jax.checkpoints.formats import read_model

        return {name: float(read_model(str(self.teacher))[1][name])}


@functools.partial(jax.jit, static_argnames="plan")
def calibrated_bias(plan: Plan, state: TrainState, batch: Batch) -> Array:
    """The b at which the sigmoid loss of `batch` has no gradient with respect to it."""
    images, texts = _embeddings(plan, state, batch)
    scale = jnp.exp(state.weights["log_scale"])
    return calibrate_bias(images, texts, scale, **pairing(plan, batch))


@functools.partial(jax.jit, static_argnames="plan")
def _temperature(plan: Plan, state: TrainState, batch: Batch) -> Array:
    first = plan.objective.lead.scale
    base = 1 / first if isinstance(first, int | float) else 0.07
    return dynamic_temperature(*_embeddings(plan, state, batch), base=base, **pairing(plan, batch))


def _embeddings(plan: Plan, state: TrainState, batch: Batch) -> tuple[Array, Array]:
    model = plan.network.build(state.weights, plan.compute)
    return embed(plan, model, batch, step_key(state))[:2]
