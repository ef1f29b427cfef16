"""Choosing a run folder, where the user has named none."""

import dataclasses
import itertools
import os

from siglip_jax.errors import UserError
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import load_config
from siglip_jax.train.folder.folder import RunFolder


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
