"""Evaluating the model that is being trained."""

import dataclasses

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.splits import Scored, Splits
from siglip_jax.evaluation.evaluate import Evaluation, evaluate
from siglip_jax.train.loop import Run
from siglip_jax.train.networks.mesh_model import MeshModel
from siglip_jax.train.plan import Plan


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Every host must make the same calls."""

    plan: Plan
    spec: ModelSpec
    splits: Splits

    def model(self, run: Run) -> MeshModel:
        """Good until the next step, which writes over the weights."""
        return MeshModel(self.plan, self.spec, run.state.weights)

    def evaluate(self, run: Run, samples: bool = False) -> Evaluation:
        """Of the first source. The sources of a mixture are scored apart, under `sources`."""
        results = {
            name: self._evaluate(run, scored, samples and number == 0)
            for number, (name, scored) in enumerate(self.splits.scored.items())
        }
        first = next(iter(results.values()))
        if len(results) == 1:
            return first
        sources = {name: result.scores for name, result in results.items()}
        return dataclasses.replace(first, scores=first.scores | {"sources": sources})

    def _evaluate(self, run: Run, scored: Scored, samples: bool) -> Evaluation:
        division, limit = self.splits.division, self.plan.config.eval_limit
        known = division if scored.held_out else None
        result = evaluate(
            self.model(run), scored.source, limit=limit, samples=samples, division=known
        )
        if not scored.held_out:
            result.scores["held_out"] = False
        elif division.checked:
            result.scores["checked_records"] = division.checked
        return result
