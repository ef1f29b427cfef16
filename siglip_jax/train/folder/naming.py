"""Choosing a run folder, where the user has named none."""

import contextlib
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
    return next(path for path in paths if not os.path.lexists(path) or _holds(path, config))


def _holds(path: str, config: TrainConfig) -> bool:
    folder = RunFolder(path)
    with contextlib.suppress(UserError, OSError):
        stored = load_config(folder.config)
        stored = dataclasses.replace(stored, steps=None) if stored.epochs else stored
        wanted = folder.as_begun(config)
        return stored == (dataclasses.replace(wanted, epochs=None) if wanted.steps else wanted)
    return False
