"""Which runs may continue in a folder, and what a launch would do there."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from siglip_jax.checkpoints import saved
from siglip_jax.checkpoints.files import read_json, read_versioned
from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.data.sources import fingerprint
from siglip_jax.data.splits import Splits
from siglip_jax.errors import UserError
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import as_settings, from_settings, load_config
from siglip_jax.train.folder import split_file
from siglip_jax.train.folder.folder import FORMAT_VERSION, Assessment, RunFolder
from siglip_jax.train.folder.inputs import Inputs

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
MODEL_FILES = ("checkpoints", "model.json", "tokenizer.json", saved.FILE_NAME)

logger = logging.getLogger(__name__)


def as_begun(folder: RunFolder, config: TrainConfig) -> TrainConfig:
    """`config`, with the `FORMER_SETTINGS` of any run that is here."""
    if not (folder.identity.exists() and folder.config.exists()):
        return config
    version = read_json(folder.identity)["format_version"]
    if version >= FORMAT_VERSION or not folder.has_made_steps():
        return config
    stored, wanted = _comparable(load_config(folder.config)), _comparable(config)
    kept = {
        key: former
        for last_version, key, former, present in FORMER_SETTINGS
        if version <= last_version and (stored[key], wanted[key]) == (former, present)
    }
    for key, former in kept.items():
        logger.info("%s stays %r, as when this run began", key, former)
    return from_settings(as_settings(config) | kept)


def assess(
    folder: RunFolder, config: TrainConfig, inputs: Inputs, accept_changes: bool = False
) -> Assessment:
    """Refuses a folder that holds anything else."""
    if not folder.identity.exists():
        _refuse_foreign_files(folder)
    else:
        read_versioned(folder.identity, FORMAT_VERSION)
    if not folder.has_begun():  # There is nothing to lose.
        splits = inputs.first_splits()
        return Assessment(config.with_steps(splits.train.size), splits)
    stored, step = split_file.read_split_file(folder.path), latest_step(folder.path) or 0
    begun = load_config(folder.config)
    mended = folder.data_error.exists() and begun.data.weights == config.data.weights
    splits = inputs.later_splits(stored, mended=mended or accept_changes)
    config = config.with_steps(splits.train.size)
    if config.epochs and config.epochs == begun.epochs and (config.steps or 0) < step:
        config = dataclasses.replace(config, steps=begun.steps)  # A mended source has shrunk.
    changes = _differences(folder, config, step, READING if mended else ())
    _refuse(folder, changes, config, may_accept=False)
    if not accept_changes:
        is_same = mended or _has_same_data(folder, inputs, splits)
        others = [] if is_same else ["its training pairs were different"]
        refuse_replaced(folder, config, inputs, others)
    if mended:
        logger.info("Taking the source as it is now, since the run stopped for it to be mended")
    if not (stored or _has_same_data(folder, inputs, splits)):
        # Its holdout went by the pictures' bytes, and can no longer be worked out.
        trained = splits.division.trained | splits.division.withheld
        splits = splits._replace(division=dataclasses.replace(splits.division, trained=trained))
    if stored:
        outdated = not inputs.are_as_in(stored)
    else:  # Until format version 3, a mixture was scored as one and a limit took one class.
        outdated = bool(config.data.mixture or config.eval_limit)
        outdated &= not is_finished(folder, config, step)
    return Assessment(config, splits, step, mended or accept_changes, outdated)


def refuse_replaced(
    folder: RunFolder, config: TrainConfig, inputs: Inputs, others: Sequence[str] = ()
) -> None:
    if folder.has_begun():
        models = [f"its {key} has been replaced" for key in folder.replaced_models(inputs)]
        _refuse(folder, [*others, *models], config, may_accept=True)


def is_finished(folder: RunFolder, config: TrainConfig, step: int) -> bool:
    """Also if the same hooks have ended it early, as they would again."""
    if not (step and folder.report.exists()):
        return False
    stored = load_config(folder.config) if config.hooks else None
    is_same = stored and (stored.steps, stored.hooks) == (config.steps, config.hooks)
    return step == config.steps or bool(is_same)


def _refuse(
    folder: RunFolder, reasons: list[str], config: TrainConfig, *, may_accept: bool
) -> None:
    if not reasons:
        return
    workdir, init, accept = "--workdir", f"--init {folder.path}", "--accept_changes"
    if config.from_python:
        workdir, init, accept = "workdir", "", "accept_changes=True"
    hint = f", with {init} to build on its model" if init and latest_step(folder.path) else ""
    hint += f"; or add {accept} to go on with this run all the same" if may_accept else ""
    raise UserError(
        f"{folder.path} holds a different run ({'; '.join(reasons)}): use another {workdir}{hint}"
    )


def _has_same_data(folder: RunFolder, inputs: Inputs, splits: Splits) -> bool:
    data = read_json(folder.identity)["data"]  # Before version 3, it was without the holdout.
    return data == inputs.data or data == fingerprint(splits.train)


def _differences(
    folder: RunFolder, config: TrainConfig, step: int, allowed: tuple[str, ...]
) -> list[str]:
    stored, wanted = _comparable(load_config(folder.config)), _comparable(config)
    changed = {key for key in stored if stored[key] != wanted[key]}
    refused = {key for key in changed if not key.startswith(ADJUSTABLE + allowed)}
    # Scores that are on record must go on meaning what the config says.
    if is_finished(folder, config, step):
        refused |= changed & {"batch_size", "batch_ramp", *EVALUATION}
    if folder.scores_before.exists():
        refused |= changed & set(EVALUATION)
    if step and config.epochs and "batch_size" in changed - refused:
        raise UserError("to resume at another batch_size, give the run's length with --steps")
    differences = [f"{key} was {stored[key]!r}, now {wanted[key]!r}" for key in sorted(refused)]
    if step > (config.steps or 0):
        differences.append(f"it has already made {step} steps")
    return differences


def _refuse_foreign_files(folder: RunFolder) -> None:
    ours = [path for path in vars(folder).values() if path != folder.path]
    ours += [folder.path / name for name in MODEL_FILES]
    if taken := [path.name for path in ours if path.exists()]:
        raise UserError(
            f"{folder.path} is not a run folder, and training would overwrite its {taken[0]}: "
            "use another --workdir"
        )


def _comparable(config: TrainConfig) -> dict[str, Any]:
    settings = as_settings(config)
    return settings | {"init": config.init and os.path.normpath(config.init)}
