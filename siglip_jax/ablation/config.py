"""An ablation's file, expanded into the configs of its runs."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import draccus

from siglip_jax.errors import UserError
from siglip_jax.shipped import ABLATIONS
from siglip_jax.storage import Path
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import (
    Settings,
    as_list,
    find_config,
    flatten,
    load_config,
    read_yaml,
)
from siglip_jax.train.folder.inputs import Inputs, model_names


@dataclasses.dataclass
class _File:
    base: str  # a training config
    title: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # for every run
    variants: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    grid: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # crossed with `variants`
    seeds: list[int] = dataclasses.field(default_factory=lambda: [0, 1, 2])


class Trial(NamedTuple):
    """One seed of one variant."""

    variant: str
    config: TrainConfig
    opened: dict[str, Inputs]  # one for the whole ablation

    def inputs(self, config: TrainConfig) -> Inputs:
        """Opens each training source on demand, and once for all the trials that share it."""
        key = repr((config.data, config.eval_config, config.eval_limit, model_names(config)))
        if key not in self.opened:
            self.opened[key] = Inputs(config)
        return self.opened[key]

    def folder(self, workdir: Path) -> Path:
        name = re.sub(r"[^\w.=+-]+", "_", self.variant).strip("._") or "_"
        return workdir / "runs" / name / f"seed-{self.config.seed}"


class Ablation(NamedTuple):
    title: str
    trials: list[Trial]  # every variant's first seed, then their second, and so on


def load_ablation(name: str, overrides: Mapping[str, Any] | None = None) -> Ablation:
    """`overrides` are config keys for every run. All configs are checked before any is run."""
    path = find_config(name, shipped=ABLATIONS)
    file = _read(path)
    variants = _variants(file)
    overrides = overrides or {}
    if fixed := overrides.keys() & {"seed", *itertools.chain(*variants.values())}:
        raise UserError(f"{name} varies {min(fixed)}, so it cannot be set for all runs")
    base = find_config(file.base, beside=path)
    trials = []
    opened: dict[str, Inputs] = {}
    for seed, (variant, changes) in itertools.product(dict.fromkeys(file.seeds), variants.items()):
        settings = {**flatten(file.settings), **changes, **overrides, "seed": seed}
        try:
            config = load_config(base, settings)
            config.loss.terms(config.objective)  # which imports any that are the user's
        except UserError as error:
            raise UserError(f"variant {variant!r}: {error}") from None
        trials.append(Trial(variant, config, opened))
    if not trials or len({trial.folder(path) for trial in trials}) < len(trials):
        raise UserError(
            f"{path} needs a seed, and variants whose names differ in a letter or digit"
        )
    return Ablation(file.title or path.stem, trials)


def _read(path: Path) -> _File:
    document = read_yaml(path)
    if parent := document.pop("extends", None):  # Its keys are replaced whole.
        document = read_yaml(find_config(parent, beside=path, shipped=ABLATIONS)) | document
    if "seeds" in document:
        document["seeds"] = as_list(document["seeds"])
    if isinstance(grid := document.get("grid"), dict):
        document["grid"] = {key: as_list(values) or [None] for key, values in grid.items()}
    try:
        return draccus.decode(_File, document)
    except draccus.utils.DraccusException as error:
        keys = ", ".join(field.name for field in dataclasses.fields(_File))
        raise UserError(f"{path} is not an ablation, whose keys are {keys}: {error}") from None


def _variants(file: _File) -> dict[str, Settings]:
    short = [key.split(".")[-1] for key in file.grid]
    axes = short if len(set(short)) == len(short) else list(file.grid)
    variants = {}
    for name, own in (file.variants or {"": {}}).items():
        for values in itertools.product(*file.grid.values()):
            parts = [name, *(f"{axis}={value}" for axis, value in zip(axes, values, strict=True))]
            point = dict(zip(file.grid, values, strict=True))
            variants[", ".join(filter(None, parts)) or "base"] = flatten(own) | point
    return variants
