"""Evaluating the model that is being trained."""

import dataclasses

import jax

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.sources import Source
from siglip_jax.evaluation.evaluate import Evaluation, evaluate
from siglip_jax.inference import Model
from siglip_jax.models.lora import merge_adapters
from siglip_jax.sharding import whole_sharding
from siglip_jax.train.loop import Run
from siglip_jax.train.plan import Plan

TRAINING_SAMPLE = 1000  # records scored when nothing is held out


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Every host must make the same calls."""

    plan: Plan
    spec: ModelSpec
    train: Source
    held_out: Source | None

    def model(self, run: Run) -> Model:
        """This host's own copy, in fp32, as `siglip_jax.load` would give it."""
        whole = whole_sharding(self.plan.mesh)
        weights = jax.jit(merge_adapters, out_shardings=whole)(run.state.weights)
        return Model(self.spec, jax.device_get(weights))

    def evaluate(self, run: Run, samples: bool = False) -> Evaluation:
        limit = self.plan.config.eval_limit or (None if self.held_out else TRAINING_SAMPLE)
        result = evaluate(
            self.model(run), self.held_out or self.train, limit=limit, samples=samples
        )
        if not self.held_out:
            result.scores["held_out"] = False
        return result
