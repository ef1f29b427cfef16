"""The three kinds of model that `fit` takes: how each begins a run, and gets its result."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax import nnx

from siglip_jax.checkpoints.formats import read_spec
from siglip_jax.checkpoints.runs import model_weights
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.arrays import Ready
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError, require
from siglip_jax.inference import Model
from siglip_jax.sharding import on_host
from siglip_jax.storage import Path
from siglip_jax.train.config.schema import ModelChoice, TrainConfig
from siglip_jax.train.config_file import Settings, as_settings, flatten, load_config
from siglip_jax.train.networks.choice import find_preset, starting_model
from siglip_jax.train.networks.module import UserModule, named_arrays, with_arrays
from siglip_jax.train.networks.network import Network
from siglip_jax.train.networks.towers import Towers
from siglip_jax.train.objectives.objective import SCALE_AND_BIAS
from siglip_jax.train.state import place

Arrays = dict[str, Any]
IN_MEMORY = "<Model>"  # as a config's `init`
# Settings that reach into the library's own towers.
TOWER_KEYS = (
    *("init", "lock_image", "lora_rank", "dropout", "patch_drop", "unmasked_finish"),
    *("compute.remat", "compute.unroll", "compute.attention", "compute.share_captions"),
    *("optimizer.image_lr_factor", "optimizer.text_lr_factor", "optimizer.decay_image"),
)


class Preprocessing(NamedTuple):
    """For a user's module, what a `ModelSpec` says about pictures and strings."""

    image: ImageSpec | None
    tokenizer: Any


class Opened(NamedTuple):
    network: Network
    spec: Any  # a ModelSpec, or a Preprocessing
    weights: Arrays  # those that are not drawn at random; none when a run resumes


class Start:
    """A model that the config describes. It is built on the devices, and kept in the run folder."""

    origin: str | None = None  # the MODEL that it was loaded from, if the config does not say
    trains_in_place = False
    reads_files = True  # It has a way to prepare pictures and strings.
    tokenizer: Any = None  # if that is known before the data is

    def __init__(self, settings: Settings):
        self._settings = settings

    def settings(self, chosen: Settings) -> Settings:
        """All the run's settings, given those that the caller has chosen."""
        return self._settings | chosen

    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened:
        has_tokens = config.init or config.model.tokenizer or config.model.text_tower
        require(
            has_tokens or not isinstance(source, Ready), "arrays of tokens need model.tokenizer"
        )
        find_preset(config.model.preset)  # A resumed run needs its kinds of tower, too.
        spec, weights = (
            (ModelSpec.load(resuming), {}) if resuming else starting_model(config, source)
        )
        return Opened(Towers(spec.config), spec, weights)

    def digest(self) -> str | None:
        """Of a model that is trained in place."""
        return None

    def update(self, weights: Arrays) -> None:
        """Puts the trained weights into such a model."""


class _Loaded(Start):
    trains_in_place = True

    def __init__(self, model: Model):
        self._model, self.origin, self.tokenizer = model, model.origin, model.spec.tokenizer

    def settings(self, chosen: Settings) -> Settings:
        require(not {"init", "init_text"} & chosen.keys(), "init and `model` both give a model")
        return _fine_tuning(IN_MEMORY) | {"from_python": {"model": "siglip_jax.Model"}} | chosen

    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened:
        spec = self._model.spec
        is_same = not resuming or ModelSpec.load(resuming).describe() == spec.describe()
        require(is_same, f"{resuming} holds a model of another shape: use another workdir")
        return Opened(Towers(spec.config), spec, {} if resuming else self._model.weights)

    def digest(self) -> str:
        return self._model.fingerprint

    def update(self, weights: Arrays) -> None:
        self._model.set_weights(model_weights(on_host(weights)))


class _Module(Start):
    trains_in_place = True

    def __init__(self, module: nnx.Module, image_size: int | None, tokenizer: Any):
        for method in ("encode_image", "encode_text"):
            require(hasattr(module, method), f"{type(module).__name__} has no method {method}")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = read_spec(tokenizer).tokenizer
        elif tokenizer and not hasattr(tokenizer, "strips_prompts"):
            tokenizer = _taking_prompts(tokenizer)
        self._module, self.tokenizer = module, tokenizer
        self._arrays: Arrays = {}
        self.reads_files = bool(image_size and tokenizer)
        self._spec = Preprocessing(ImageSpec(image_size) if image_size else None, tokenizer)

    def settings(self, chosen: Settings) -> Settings:
        usual = as_settings(TrainConfig(steps=1))
        if refused := [key for key in TOWER_KEYS if chosen.get(key, usual[key]) != usual[key]]:
            raise UserError(
                f"{refused[0]} applies only to the library's own towers; build it into your "
                "module, or into an optax optimiser"
            )
        size = f" at {self._spec.image.size} px" if self._spec.image else ""
        kind = chosen.get("optimizer.kind", "auto")
        return chosen | {
            "optimizer.kind": "adamw" if kind == "auto" else kind,
            "compute.share_captions": False,  # Its text tower may have dropout or a batch norm.
            "from_python": {"model": type(self._module).__name__ + size},
        }

    def open(self, config: TrainConfig, source: Source, resuming: Path | None = None) -> Opened:
        if isinstance(source, Ready):
            images, tokens = source.example[:2]
        else:
            require(self.reads_files, "to read files, a module needs image_size= and tokenizer=")
            size = self._spec.image.size if self._spec.image else 0
            images, tokens = (
                np.zeros((2, size, size, 3), np.uint8),
                self._spec.tokenizer(["a", "b"]),
            )
        arrays, self._arrays = self._arrays, {}
        network = UserModule(self._module, {"image": images, "text": tokens})
        return Opened(network, self._spec, {} if resuming else arrays)

    def digest(self) -> str:
        """Keeps the arrays for `open`, in which the hosts cannot exchange them."""
        digest, self._arrays = xxhash.xxh3_128(), on_host(named_arrays(self._module))
        for name, array in sorted(self._arrays.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def update(self, weights: Arrays) -> None:
        for name in SCALE_AND_BIAS:
            if not hasattr(self._module, name):
                setattr(self._module, name, nnx.Param(jnp.float32(0)))
        arrays = {
            name: _placed_as(old, on_host(weights[name]))
            for name, old in named_arrays(self._module).items()
        }
        nnx.update(self._module, with_arrays(nnx.state(self._module), arrays))


def starting_point(model: Any, image_size: int | None, tokenizer: Any) -> Start:
    if isinstance(model, nnx.Module):
        return _Module(model, image_size, tokenizer)
    require(not (image_size or tokenizer), "image_size and tokenizer are for your own module")
    if isinstance(model, Model):
        return _Loaded(model)
    if isinstance(model, str | os.PathLike):
        return Start(_fine_tuning(os.fspath(model)))
    if isinstance(model, ModelChoice):
        return Start(_section(TrainConfig(steps=1, model=model), "model."))
    require(
        isinstance(model, Mapping),
        f"a {type(model).__name__} cannot be trained: give what siglip_jax.load returns, a MODEL's "
        "name, an nnx.Module, or a config's `model` section",
    )
    return Start(flatten({"model": dict(model)}))


def _fine_tuning(init: str) -> Settings:
    """The rate that suits a new model would ruin a trained one."""
    config = load_config("finetune", {"init": init})
    return _section(config, "init", "batch_size", "optimizer.", "compute.remat")


def _section(config: TrainConfig, *prefixes: str) -> Settings:
    return {key: value for key, value in as_settings(config).items() if key.startswith(prefixes)}


def _taking_prompts(tokenize: Callable[[list[str]], Any]) -> Callable[..., np.ndarray]:
    def tokenizer(texts: list[str], *, prompts: bool = False) -> np.ndarray:
        return np.asarray(tokenize(list(texts) or [""]))[: len(texts)]

    return tokenizer


def _placed_as(old: Any, new: np.ndarray) -> jax.Array:
    is_spread = isinstance(old, jax.Array) and len(old.sharding.device_set) > 1
    return place(new, old) if is_spread else jnp.array(new)
