"""Evaluating the model that is being trained: on request, and every `eval_every` steps."""

import dataclasses
from typing import Any

from siglip_jax.data.arrays import Ready
from siglip_jax.data.splits import TRAINING_SAMPLE, Scored, Splits
from siglip_jax.evaluation.arrays import evaluate_arrays
from siglip_jax.evaluation.evaluate import Evaluation, evaluate
from siglip_jax.train.folder.folder import as_row
from siglip_jax.train.hooks.hook import Hook, Row, Run
from siglip_jax.train.networks.mesh_model import MeshModel


@dataclasses.dataclass(frozen=True)
class Evaluator(Hook):
    """Every host must make the same calls."""

    spec: Any
    splits: Splits

    def on_log(self, run: Run, row: Row) -> None:
        if run.plan.evaluates_at(row["step"]):
            row |= as_row(self.evaluate(run).scores)

    def model(self, run: Run) -> MeshModel:
        """Good until the next step, which writes over the weights."""
        return MeshModel(run.plan, self.spec, run.state.weights)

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
        division, limit = self.splits.division, run.plan.config.eval_limit
        known = division if scored.held_out else None
        model, source = self.model(run), scored.source
        if isinstance(source, Ready):
            limit = limit or (None if scored.held_out else TRAINING_SAMPLE)
            result = evaluate_arrays(model.embed_arrays, source, limit, known)
        else:
            result = evaluate(model, source, limit=limit, samples=samples, division=known)
        if not scored.held_out:
            result.scores["held_out"] = False
        elif division.checked:
            result.scores["checked_records"] = division.checked
        return result
