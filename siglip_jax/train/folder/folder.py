"""A run folder's own files, and its name where the user has given none."""

import dataclasses
import itertools
import json
import os
from typing import Any, NamedTuple

from siglip_jax.checkpoints.files import parsing, read_json, write_json
from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.splits import Splits
from siglip_jax.errors import UserError, require
from siglip_jax.evaluation.scores import Scores, flattened
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import replace_file
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import load_config, to_yaml
from siglip_jax.train.folder import split_file
from siglip_jax.train.folder.inputs import Inputs

FORMAT_VERSION = 4

Row = dict[str, Any]  # one line of metrics.jsonl


class Assessment(NamedTuple):
    """What a launch would do in a folder."""

    config: TrainConfig  # with its `steps`
    splits: Splits
    step: int = 0  # of the latest checkpoint
    mended: bool = False  # The data may have changed, with the user's leave.
    outdated: bool = False  # Scores on record are of other pairs than would be scored now.


class RunFolder:
    def __init__(self, path: PathLike):
        self.path = Path(path)
        require(
            self.path.holds_checkpoints(),
            f"a run folder must be local, or on gs:// with no # or ? in its name; {path} is not",
        )
        self.identity = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.scores = self.path / "eval.json"
        self.scores_before = self.path / "eval_before.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.image_cache = self.path / "image_cache.safetensors"
        self.split = self.path / split_file.NAME
        self.data_error = self.path / "data_error.txt"  # While it is there, the data may change.

    def rows(self) -> list[Row]:
        if not self.metrics.exists():
            return []
        *whole, _ = self.metrics.read_bytes().split(b"\n")  # A kill can cut the last line short.
        with parsing(self.metrics):
            return [json.loads(line) for line in whole]

    def scored_rows(self) -> list[Row]:
        """A finished run's rows, with the final scores added to the last."""
        *earlier, last = self.rows() or [{}]
        return [*earlier, last | as_row(read_json(self.scores))]

    def read_scores_before(self) -> Scores | None:
        return read_json(self.scores_before) if self.scores_before.exists() else None

    def results(self) -> list[str]:
        """The digests of the models that this run has handed back, trained in place."""
        return read_json(self.identity).get("results", []) if self.has_begun() else []

    def add_result(self, digest: str) -> None:
        if digest not in (known := self.results()):
            write_json(self.identity, read_json(self.identity) | {"results": [*known, digest]})

    def create(self, inputs: Inputs, spec: Any) -> None:
        """A run that starts again, killed before its first checkpoint, keeps its version."""
        version = read_json(self.identity)["format_version"] if self.has_begun() else None
        identity = {"format_version": version or FORMAT_VERSION}
        write_json(self.identity, identity | {"data": inputs.data, "models": inputs.models})
        if isinstance(spec, ModelSpec):
            spec.save(self.path)
        else:  # Only its own code can open a user's module.
            (self.path / "model.json").unlink(missing_ok=True)
        self.scores_before.unlink(missing_ok=True)
        self.image_cache.unlink(missing_ok=True)

    def began_with(self, inputs: Inputs) -> bool:
        """Whether no model that this run started from has been replaced, as far as is known."""
        return not (self.replaced_models(inputs) or read_json(self.identity).get("replaced"))

    def begin(self, found: Assessment, inputs: Inputs, scores_before: Scores | None) -> None:
        """Records what is about to train, and drops the results that it will outdate."""
        self.report.unlink(missing_ok=True)
        self.scores.unlink(missing_ok=True)
        if scores_before:
            write_json(self.scores_before, scores_before)
        elif found.outdated:
            self.scores_before.unlink(missing_ok=True)
        inputs.split_file(found.splits.division).write(self.path)
        identity = read_json(self.identity)
        identity |= {} if self.began_with(inputs) else {"replaced": True}
        models = identity.get("models", {}) | inputs.models
        write_json(self.identity, identity | {"data": inputs.data, "models": models})
        replace_file(self.config, to_yaml(found.config).encode())
        self.data_error.unlink(missing_ok=True)

    def replaced_models(self, inputs: Inputs) -> list[str]:
        """One that has gone does not count: a run with a checkpoint has no need of it."""
        stored = read_json(self.identity).get("models", {})
        return [key for key in stored if inputs.models.get(key, stored[key]) != stored[key]]

    def has_begun(self) -> bool:
        return self.identity.exists() and self.has_made_steps()

    def has_made_steps(self) -> bool:
        return bool(latest_step(self.path) or (self.metrics.exists() and self.metrics.read_bytes()))


def as_row(scores: Scores) -> Row:
    return {f"eval/{name}": score for name, score in flattened(scores).items()}


def default_workdir(config: TrainConfig, name: str) -> str:
    """Of runs/NAME, runs/NAME-2 and so on: the first that holds this very config, or nothing."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    paths = (os.path.join("runs", folder) for folder in itertools.chain([name], numbered))
    return next(p for p in paths if not os.path.lexists(p) or _holds(RunFolder(p), config))


def _holds(folder: RunFolder, config: TrainConfig) -> bool:
    try:
        stored = load_config(folder.config)
    except UserError:
        return False
    length = {"epochs": None} if config.steps else {"steps": stored.steps}  # as a launch sets it
    return stored == dataclasses.replace(config, **length)
