"""Distillation as a term: learning the match probabilities of a frozen teacher."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.losses import Teacher, distillation_loss
from siglip_jax.models.weights import Weights
from siglip_jax.sharding import row_sharding
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.forward import embed
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives.term import Term, TermInput
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import place, with_shardings

if TYPE_CHECKING:  # The step runs without the data's libraries.
    from siglip_jax.train.feed.feed import Feed


@dataclass(frozen=True, kw_only=True)
class Distillation(Term):
    """The teacher sees the student's pairs and crops, through its own preprocessing."""

    teacher: str = field(kw_only=False)  # a MODEL

    def loss(self, x: TermInput) -> Array:
        return distillation_loss(x.images, x.texts, x.scale, x.bias, x.extra, **x.pairing)

    def prepare(self, plan: Plan, feed: "Feed") -> Callable[[Batch], Teacher]:
        # Imported here, since the step runs without its libraries.
        from siglip_jax.checkpoints.formats import read_model

        spec, stored = read_model(self.teacher)
        own = dataclasses.replace(plan, network=Towers(spec.config), cached_images=False)
        weights = jax.tree.map(place, stored, with_shardings(own, own.network.shapes))
        view, next_batch = jax.jit(functools.partial(_view, own)), feed.add_stream(spec)
        return lambda _: view(weights, next_batch())

    def abstract_extra(self, plan: Plan, batch: Batch) -> tuple[Teacher, Any]:
        from siglip_jax.checkpoints.formats import read_spec

        teacher, rows = Towers(read_spec(self.teacher).config), row_sharding(plan.mesh)
        array = functools.partial(jax.ShapeDtypeStruct, dtype=plan.compute.dtype, sharding=rows)
        images, texts = (array((len(x), teacher.width)) for x in (batch.valid, batch.tokens))
        scalar = jax.ShapeDtypeStruct((), "float32")
        return Teacher(images, texts, scalar, scalar), teacher.shapes  # type: ignore[arg-type]


def _view(plan: Plan, weights: Weights, batch: Batch) -> Teacher:
    images, texts, _ = embed(plan, plan.network.build(weights, plan.compute), batch, key=None)
    return Teacher(images, texts, jnp.exp(weights["log_scale"]), weights["bias"])
