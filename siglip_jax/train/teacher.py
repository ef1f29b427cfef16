"""A frozen model that embeds each batch beside the one that is trained."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from siglip_jax.checkpoints.formats import read_model
from siglip_jax.losses import Teacher
from siglip_jax.models.weights import Weights, weight_shapes
from siglip_jax.train.batch import Batch
from siglip_jax.train.objective import embed
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import place, with_shardings


class TeacherModel:
    """It has its own preprocessing, `spec`, so its batches are made apart from the student's."""

    def __init__(self, plan: Plan):
        name = str(plan.config.loss.teacher)
        self.spec, weights = read_model(name)
        frozen = dataclasses.replace(plan.config, init=name, lock_image=True)
        own = dataclasses.replace(plan, config=frozen, model=self.spec.config, cached_images=False)
        self._weights = jax.tree.map(place, weights, with_shardings(own, weight_shapes(own.model)))
        self._view = jax.jit(functools.partial(_view, own))

    def __call__(self, batch: Batch) -> Teacher:
        return self._view(self._weights, batch)


def _view(plan: Plan, weights: Weights, batch: Batch) -> Teacher:
    images, texts, _ = embed(plan, weights, batch, key=None)
    return Teacher(images, texts, jnp.exp(weights["log_scale"]), weights["bias"])
