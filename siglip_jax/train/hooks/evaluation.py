"""Evaluating the model that is being trained: on request, and every `eval_every` steps."""

import dataclasses
from typing import Any

from siglip_jax.data.arrays import Ready
from siglip_jax.data.splits import TRAINING_SAMPLE, Scored, Splits
from siglip_jax.evaluation.arrays import evaluate_arrays
from siglip_jax.evaluation.evaluate import Evaluation, evaluate
from siglip_jax.evaluation.scores import flattened
from siglip_jax.train.hooks.hook import Hook, Row, Run
from siglip_jax.train.hooks.recorder import Recorder
from siglip_jax.train.networks.mesh_model import MeshModel


class Evaluator(Hook):
    """Adds the scores to the step's row. The last step's are in `eval.json` instead."""

    def __init__(self, scorer: "Scorer", recorder: Recorder):
        self._scorer, self._recorder = scorer, recorder

    def after_step(self, run: Run) -> None:
        if _is_due(run, run.step):
            self._recorder.read(run)  # now, before the next step writes over the weights

    def on_log(self, run: Run, row: Row) -> None:
        if _is_due(run, row["step"]):
            scores = flattened(self._scorer.evaluate(run).scores)
            row |= {f"eval/{name}": score for name, score in scores.items()}


def _is_due(run: Run, step: int) -> bool:
    every = run.plan.config.eval_every
    return bool(every and step % every == 0 and step < run.plan.steps)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Every host must make the same calls."""

    spec: Any
    splits: Splits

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
