"""How a user's own NNX module begins a run, and gets its result."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax import nnx

from siglip_jax.checkpoints.formats import read_spec
from siglip_jax.data.arrays import Ready
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError, require
from siglip_jax.sharding import on_host
from siglip_jax.storage import Path
from siglip_jax.train.config.schema import TrainConfig
from siglip_jax.train.config_file import Settings, as_settings
from siglip_jax.train.networks.module import UserModule, named_arrays, with_arrays
from siglip_jax.train.networks.start import Opened, Start
from siglip_jax.train.objectives.objective import SCALE_AND_BIAS
from siglip_jax.train.state import place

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


class ModuleStart(Start):
    def __init__(self, module: nnx.Module, image_size: int | None, tokenizer: Any):
        for method in ("encode_image", "encode_text"):
            require(hasattr(module, method), f"{type(module).__name__} has no method {method}")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = read_spec(tokenizer).tokenizer
        elif tokenizer and not hasattr(tokenizer, "strips_prompts"):
            tokenizer = _taking_prompts(tokenizer)
        self._module, self.tokenizer = module, tokenizer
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
            images, tokens = np.zeros((2, size, size, 3), np.uint8), self.tokenizer(["a", "b"])
        network = UserModule(self._module, {"image": images, "text": tokens})
        return Opened(network, self._spec, {} if resuming else named_arrays(self._module))

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for name, array in sorted(named_arrays(self._module).items()):
            array = on_host(array)
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def update(self, weights: dict[str, Any]) -> None:
        for name in SCALE_AND_BIAS:
            if not hasattr(self._module, name):
                setattr(self._module, name, nnx.Param(jnp.float32(0)))
        arrays = {
            name: _placed_as(old, on_host(weights[name]))
            for name, old in named_arrays(self._module).items()
        }
        nnx.update(self._module, with_arrays(nnx.state(self._module), arrays))


def _taking_prompts(tokenize: Callable[[list[str]], Any]) -> Callable[..., np.ndarray]:
    def tokenizer(texts: list[str], *, prompts: bool = False) -> np.ndarray:
        return np.asarray(tokenize(list(texts) or [""]))[: len(texts)]

    return tokenizer


def _placed_as(old: Any, new: np.ndarray) -> jax.Array:
    is_spread = isinstance(old, jax.Array) and len(old.sharding.device_set) > 1
    return place(new, old) if is_spread else jnp.array(new)
