"""How the model that `fit` is given begins a run, and gets its result."""

import abc
from typing import Any, NamedTuple

from siglip_jax.checkpoints.runs import model_weights
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.arrays import Ready
from siglip_jax.data.records import Source
from siglip_jax.errors import require
from siglip_jax.inference import Model
from siglip_jax.sharding import on_host
from siglip_jax.storage import Path
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import Settings, as_settings, load_config
from siglip_jax.train.networks.choice import find_preset, starting_model
from siglip_jax.train.networks.network import Network
from siglip_jax.train.networks.towers import Towers

IN_MEMORY = "<Model>"  # as a config's `init`


class Opened(NamedTuple):
    network: Network
    spec: Any  # how pictures and strings are prepared: a ModelSpec, or a module's Preprocessing
    weights: dict[str, Any]  # those that are not drawn at random; none when a run resumes


class Start(abc.ABC):
    """Every host must make the same calls."""

    origin: str | None = None  # the MODEL that it was loaded from, if the config does not say
    reads_files = True  # It has a way to prepare pictures and strings.
    tokenizer: Any = None  # if that is known before the data is

    @abc.abstractmethod
    def settings(self, chosen: Settings) -> Settings:
        """All the run's settings, given those that the caller has chosen."""

    @abc.abstractmethod
    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened: ...

    def digest(self) -> str | None:
        """Only of a model that the caller holds, and that is therefore trained in place."""
        return None

    def update(self, weights: dict[str, Any]) -> None:
        """Gives such a model its result."""
        raise NotImplementedError


class Configured(Start):
    """A model that the config describes. It is built on the devices, and kept in the run folder."""

    def __init__(self, settings: Settings):
        self._settings = settings

    def settings(self, chosen: Settings) -> Settings:
        return self._settings | chosen

    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened:
        if isinstance(source, Ready) and not (config.init or config.model.text_tower):
            require(config.model.tokenizer, "arrays of tokens need model.tokenizer")
        if resuming:
            find_preset(config.model.preset)  # which may bring kinds of tower
            spec = ModelSpec.load(resuming)
            return Opened(Towers(spec.config), spec, {})
        spec, weights = starting_model(config, source)
        return Opened(Towers(spec.config), spec, weights)


class Loaded(Start):
    """What `load` returns."""

    def __init__(self, model: Model):
        self._model, self.origin, self.tokenizer = model, model.origin, model.spec.tokenizer

    def settings(self, chosen: Settings) -> Settings:
        require(not {"init", "init_text"} & chosen.keys(), "init and `model` both give a model")
        return fine_tuning(IN_MEMORY) | {"from_python": {"model": "siglip_jax.Model"}} | chosen

    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened:
        spec = self._model.spec
        is_same = not resuming or ModelSpec.load(resuming).describe() == spec.describe()
        require(is_same, f"{resuming} holds a model of another shape: use another workdir")
        return Opened(Towers(spec.config), spec, {} if resuming else self._model.weights)

    def digest(self) -> str:
        return self._model.fingerprint

    def update(self, weights: dict[str, Any]) -> None:
        self._model.set_weights(model_weights(on_host(weights)))


def fine_tuning(init: str) -> Settings:
    """The rate that suits a new model would ruin a trained one."""
    settings = as_settings(load_config("finetune", {"init": init}))
    wanted = "init", "batch_size", "optimizer.", "compute.remat"
    return {key: value for key, value in settings.items() if key.startswith(wanted)}
