"""The arguments of `fit`, sorted into settings, which a run folder can store, and objects."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from siglip_jax.data.arrays import Batches, open_dataset
from siglip_jax.data.config import DataConfig
from siglip_jax.errors import require
from siglip_jax.inference import Model
from siglip_jax.train import hooks as own_hooks
from siglip_jax.train.config.plugins import construct, described_hook, described_term, find
from siglip_jax.train.config.schema import ModelChoice, TrainConfig
from siglip_jax.train.config.user_optimizer import adapted
from siglip_jax.train.config_file import as_list, flatten, from_settings
from siglip_jax.train.folder.inputs import Inputs
from siglip_jax.train.hooks.hook import Hook
from siglip_jax.train.networks.module_start import ModuleStart
from siglip_jax.train.networks.start import Configured, Loaded, Start, fine_tuning
from siglip_jax.train.objectives.objective import Objective


class Arguments:
    """Reading them touches no device, since the hosts may not have joined yet."""

    def __init__(self, model: Any, data: Any, optimizer: Any, hooks: Any, keys: dict[str, Any]):
        keys = {key: value for key, value in keys.items() if value is not None}
        require(not keys.get("from_python"), "this config records a call of `fit`; make that call")
        preprocessing = keys.pop("image_size", None), keys.pop("tokenizer", None)
        self.start = _starting_point(model, *preprocessing)
        self._datasets, keys["data"] = _data_section(data)
        self.optimizer, keys["optimizer"] = _optimizer_section(optimizer)
        self.hooks = list(map(_hook, as_list(hooks)))
        self._chose_batch_size, terms = "batch_size" in keys, as_list(keys.get("objective"))
        keys["objective"] = list(map(described_term, terms))
        keys["hooks"] = list(map(described_hook, as_list(hooks)))
        settings = self.start.settings(flatten({k: _as_dict(v) for k, v in keys.items()}))
        if self.optimizer:
            settings = {k: v for k, v in settings.items() if not k.startswith("optimizer.")}
            settings["from_python"] = settings.get("from_python", {}) | {"optimizer": "optax"}
        self.config = from_settings(settings)
        self.objective = Objective(self.config.loss.terms(terms))

    def open_inputs(self, config: TrainConfig) -> tuple[TrainConfig, Inputs]:
        """Also `config`, with a batch size that suits the data if none was chosen."""
        opened = {
            key: open_dataset(dataset, config.data, self.start.reads_files, self.start.tokenizer)
            for key, dataset in self._datasets.items()
        }
        train, size = opened.get("source"), config.batch_size
        inputs = Inputs(config, train, opened.get("eval_source"), self.start.origin)
        if isinstance(train, Batches):
            size = train.rows * jax.process_count()
            is_same = not (self._chose_batch_size and config.batch_size != size)
            require(is_same and not config.batch_ramp, f"the iterator gives only batches of {size}")
        elif inputs.whole.size and not self._chose_batch_size:
            pairs = int(inputs.whole.size * (1 - max(inputs.sources.fractions)))
            size = min(size, max(2, pairs - pairs % jax.device_count()))
        return dataclasses.replace(config, batch_size=size), inputs


def _starting_point(model: Any, image_size: int | None, tokenizer: Any) -> Start:
    if isinstance(model, nnx.Module):
        return ModuleStart(model, image_size, tokenizer)
    require(not (image_size or tokenizer), "image_size and tokenizer are for your own module")
    if isinstance(model, Model):
        return Loaded(model)
    if isinstance(model, str | os.PathLike):
        return Configured(fine_tuning(os.fspath(model)))
    require(
        isinstance(model, Mapping | ModelChoice),
        f"a {type(model).__name__} cannot be trained: give what siglip_jax.load returns, a MODEL's "
        "name, an nnx.Module, or a config's `model` section",
    )
    section = dataclasses.asdict(model) if isinstance(model, ModelChoice) else dict(model)
    return Configured(flatten({"model": section}))


def _data_section(data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The datasets that are objects, and the `data:` section with a name in place of each."""
    is_section = isinstance(data, Mapping) and {"source", "mixture"} & data.keys()
    section = _as_dict(data) if is_section or isinstance(data, DataConfig) else {"source": data}
    datasets = {
        key: dataset
        for key in ("source", "eval_source")
        if not isinstance(dataset := section.get(key), str | os.PathLike | None)
    }
    return datasets, section | {key: f"<{type(d).__name__}>" for key, d in datasets.items()}


def _optimizer_section(optimizer: Any) -> tuple[Any, dict[str, Any]]:
    """An optax optimiser, or else the `optimizer:` section."""
    if hasattr(optimizer, "init"):
        return adapted(optimizer), {}
    section = {"kind": optimizer} if isinstance(optimizer, str) else _as_dict(optimizer or {})
    require(isinstance(section, dict), f"{optimizer!r:.100} is no optax optimiser")
    return None, section


def _as_dict(section: Any) -> Any:
    """Unlike `dataclasses.asdict`, it copies no dataset."""
    fields = vars(section) if dataclasses.is_dataclass(section) else section
    return dict(fields) if isinstance(fields, Mapping) else section


def _hook(entry: Any) -> Any:
    hook, options = find(entry, "hook", own_hooks)
    if isinstance(hook, type):
        hook = construct(hook, options)
    else:
        require(not options, f"the hook {entry!r:.200} is no class, so it takes no options")
    is_hook = isinstance(hook, Hook) or callable(hook)
    require(is_hook, f"{hook!r:.100} is neither a Hook nor a function of (step, metrics)")
    return hook
