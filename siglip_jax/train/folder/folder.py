"""A run folder's own files, and the rule for which runs may continue in it."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from siglip_jax.checkpoints.files import check_version, parsing, read_json, write_json
from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.sources import fingerprint
from siglip_jax.data.splits import Splits
from siglip_jax.errors import UserError, require
from siglip_jax.evaluation.scores import Scores, flattened
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import replace_file
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import as_settings, from_settings, load_config, to_yaml
from siglip_jax.train.folder import split_file
from siglip_jax.train.folder.inputs import Inputs
from siglip_jax.train.hooks.hook import Row

FORMAT_VERSION = 4

# Where the shipped configs have changed: for runs up to each format version, a key's value then
# and now. Such a run keeps the former, so that the command that began it still resumes it.
FORMER_SETTINGS = [
    (1, "model.tokenizer", None, "google/siglip-base-patch16-224"),
    (1, "model.text.length", None, 16),
    (1, "data.holdout", 0.0, "auto"),
    (2, "data.holdout", 0.1, "auto"),
    (2, "data.holdout", 0.05, "auto"),
    (2, "data.checked_records", 20_000, 100_000),
    (3, "data.shuffle_buffer", 5000, 250_000),
]

# Keys, and sections, that may change when a run resumes. The sources may move too: what they hold
# is compared instead.
ADJUSTABLE = (
    *("steps", "epochs", "batch_size", "batch_ramp", "micro_batch_size", "cache_images"),
    *("log_every", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_limit"),
    *("profile_steps", "hooks", "cluster."),
    *("compute.remat", "compute.unroll", "compute.fsdp", "compute.peak_tflops"),
    *("compute.attention", "compute.share_captions", "loss.backend"),
    *("data.source", "data.eval_source", "data.image_root", "data.tfds_dir"),
    *("data.workers", "data.shuffle_mib", "data.max_skip_rate", "eval_config"),
)
EVALUATION = ("eval_limit", "eval_config", "data.eval_source")
# Keys that an error in the data may tell the user to set.
READING = ("data.encoding", "data.image_column", "data.text_column", "data.label_column")

logger = logging.getLogger(__name__)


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

    def as_begun(self, config: TrainConfig) -> TrainConfig:
        """`config`, with the `FORMER_SETTINGS` of any run that is here."""
        if not (self.identity.exists() and self.config.exists()):
            return config
        version = read_json(self.identity)["format_version"]
        if version >= FORMAT_VERSION or not self._has_made_steps():
            return config
        stored, wanted = _comparable(load_config(self.config)), _comparable(config)
        kept = {
            key: former
            for last_version, key, former, present in FORMER_SETTINGS
            if version <= last_version and (stored[key], wanted[key]) == (former, present)
        }
        for key, former in kept.items():
            logger.info("%s stays %r, as when this run began", key, former)
        return from_settings(as_settings(config) | kept)

    def assess(
        self, config: TrainConfig, inputs: Inputs, accept_changes: bool = False
    ) -> Assessment:
        """Refuses a folder that holds anything else."""
        if not self.identity.exists():
            self._refuse_foreign_files()
        else:
            check_version(self.identity, read_json(self.identity), FORMAT_VERSION)
        if not self._has_begun():  # There is nothing to lose.
            splits = inputs.first_splits()
            return Assessment(config.with_steps(splits.train.size), splits)
        stored, step = split_file.read_split_file(self.path), latest_step(self.path) or 0
        begun = load_config(self.config)
        mended = self.data_error.exists() and begun.data.weights == config.data.weights
        splits = inputs.later_splits(stored, mended=mended or accept_changes)
        config = config.with_steps(splits.train.size)
        if config.epochs and config.epochs == begun.epochs and (config.steps or 0) < step:
            config = dataclasses.replace(config, steps=begun.steps)  # A mended source has shrunk.
        changes = self._differences(config, step, READING if mended else ())
        self._refuse(changes, config, may_accept=False)
        if not accept_changes:
            is_same = mended or self._has_same_data(inputs, splits)
            self.refuse_replaced(
                config, inputs, [] if is_same else ["its training pairs were different"]
            )
        if mended:
            logger.info("Taking the source as it is now, since the run stopped for it to be mended")
        if not (stored or self._has_same_data(inputs, splits)):
            # Its holdout went by the pictures' bytes, and can no longer be worked out.
            lost = splits.division
            splits = splits._replace(
                division=dataclasses.replace(lost, trained=lost.trained | lost.withheld)
            )
        if stored:
            outdated = not inputs.are_as_in(stored)
        else:  # Until format version 3, a mixture was scored as one and a limit took one class.
            outdated = bool(config.data.mixture or config.eval_limit)
            outdated &= not self.is_finished(config, step)
        return Assessment(config, splits, step, mended or accept_changes, outdated)

    def refuse_replaced(
        self, config: TrainConfig, inputs: Inputs, others: Sequence[str] = ()
    ) -> None:
        if self._has_begun():
            models = [f"its {key} has been replaced" for key in self._replaced_models(inputs)]
            self._refuse([*others, *models], config, may_accept=True)

    def is_finished(self, config: TrainConfig, step: int) -> bool:
        """Also if the config's own hooks have ended it early, as they would again."""
        if not (step and self.report.exists()):
            return False
        stored = load_config(self.config) if config.hooks else None
        is_same = stored and (stored.steps, stored.hooks) == (config.steps, config.hooks)
        return step == config.steps or bool(is_same)

    def rows(self) -> list[Row]:
        if not self.metrics.exists():
            return []
        *whole, _torn = self.metrics.read_bytes().split(
            b"\n"
        )  # A kill can cut the last line short.
        with parsing(self.metrics):
            return [json.loads(line) for line in whole]

    def scored_rows(self) -> list[Row]:
        """A finished run's rows, with the final scores added to the last."""
        *earlier, last = self.rows() or [{}]
        scores = flattened(read_json(self.scores))
        return [*earlier, last | {f"eval/{name}": score for name, score in scores.items()}]

    def read_scores_before(self) -> Scores | None:
        return read_json(self.scores_before) if self.scores_before.exists() else None

    @contextlib.contextmanager
    def awaiting_mended_data(self, fault: type[Exception]) -> Iterator[None]:
        """A run that asks for its data to be mended must take it when it has been."""
        try:
            yield
        except fault as error:
            replace_file(self.data_error, f"{error}\n".encode(errors="replace"))
            raise

    def results(self) -> list[str]:
        """The digests of the models that this run has handed back, trained in place."""
        return read_json(self.identity).get("results", []) if self._has_begun() else []

    def add_result(self, digest: str) -> None:
        if digest not in (known := self.results()):
            write_json(self.identity, read_json(self.identity) | {"results": [*known, digest]})

    def create(self, inputs: Inputs, spec: Any) -> None:
        """A run that starts again, killed before its first checkpoint, keeps its version."""
        version = read_json(self.identity)["format_version"] if self._has_begun() else None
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
        return not (self._replaced_models(inputs) or read_json(self.identity).get("replaced"))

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

    def _refuse(self, reasons: list[str], config: TrainConfig, *, may_accept: bool) -> None:
        if not reasons:
            return
        workdir, init, accept = "--workdir", f"--init {self.path}", "--accept_changes"
        if config.from_python:
            workdir, init, accept = "workdir", "", "accept_changes=True"
        hint = f", with {init} to build on its model" if init and latest_step(self.path) else ""
        hint += f"; or add {accept} to go on with this run all the same" if may_accept else ""
        raise UserError(
            f"{self.path} holds a different run ({'; '.join(reasons)}): use another {workdir}{hint}"
        )

    def _has_same_data(self, inputs: Inputs, splits: Splits) -> bool:
        data = read_json(self.identity)["data"]  # Before version 3, it was without the holdout.
        return data == inputs.data or data == fingerprint(splits.train)

    def _replaced_models(self, inputs: Inputs) -> list[str]:
        """One that has gone does not count: a run with a checkpoint has no need of it."""
        stored = read_json(self.identity).get("models", {})
        return [key for key in stored if inputs.models.get(key, stored[key]) != stored[key]]

    def _has_begun(self) -> bool:
        return self.identity.exists() and self._has_made_steps()

    def _has_made_steps(self) -> bool:
        return bool(latest_step(self.path) or (self.metrics.exists() and self.metrics.read_bytes()))

    def _differences(self, config: TrainConfig, step: int, allowed: tuple[str, ...]) -> list[str]:
        stored, wanted = _comparable(load_config(self.config)), _comparable(config)
        changed = {key for key in stored if stored[key] != wanted[key]}
        refused = {key for key in changed if not key.startswith(ADJUSTABLE + allowed)}
        # Scores that are on record must go on meaning what the config says.
        if self.is_finished(config, step):
            refused |= changed & {"batch_size", "batch_ramp", *EVALUATION}
        if self.scores_before.exists():
            refused |= changed & set(EVALUATION)
        if step and config.epochs and "batch_size" in changed - refused:
            raise UserError("to resume at another batch_size, give the run's length with --steps")
        differences = [f"{key} was {stored[key]!r}, now {wanted[key]!r}" for key in sorted(refused)]
        if step > (config.steps or 0):
            differences.append(f"it has already made {step} steps")
        return differences

    def _refuse_foreign_files(self) -> None:
        ours = [path for path in vars(self).values() if path != self.path]
        ours += [self.path / name for name in ("checkpoints", "model.json", "tokenizer.json")]
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(
                f"{self.path} is not a run folder, and training would overwrite its {taken[0]}: "
                "use another --workdir"
            )


def _comparable(config: TrainConfig) -> dict[str, Any]:
    settings = as_settings(config)
    return settings | {"init": config.init and os.path.normpath(config.init)}
