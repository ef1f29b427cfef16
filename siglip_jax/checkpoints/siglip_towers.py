"""SigLIP's image tower on its own: from transformers' models that hold one, and from timm."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from siglip_jax.checkpoints import hf, hf_names, open_clip
from siglip_jax.checkpoints.files import parsing
from siglip_jax.checkpoints.foreign import Backbone, require_settings
from siglip_jax.checkpoints.location import Location
from siglip_jax.checkpoints.naming import Naming, import_weights
from siglip_jax.checkpoints.other_models import TIMM_VARIANTS, siglip_vision_config, timm_siglip
from siglip_jax.checkpoints.tensors import Tensors, find_safetensors
from siglip_jax.data.images import ImageSpec
from siglip_jax.models.config import ImageTowerConfig
from siglip_jax.models.presets import VARIANTS
from siglip_jax.models.weights import resampled_positions, trunk_shapes

# What a larger model, or an older transformers, puts before the names of the tower's weights.
PREFIX = re.compile(r"(model\.)?vision_tower\.(vision_model\.)?|vision_model\.")
_Stored = tuple[ImageTowerConfig, ImageSpec, Naming, Callable[[], Tensors]]


def open_siglip_tower(
    location: Location, stored: dict[str, Any], size: int | None
) -> Backbone | None:
    """For pictures of `size` pixels, or of its own size. None if `stored` describes none."""
    if named := timm_siglip(stored):
        own, image, naming, open_tensors = _of_timm(location, stored, named)
    elif (vision := siglip_vision_config(stored)) is not None:
        own, image, naming, open_tensors = _of_transformers(location, stored, vision)
    else:
        return None
    config = dataclasses.replace(own, size=size or own.size)

    def read() -> dict[str, np.ndarray]:
        found = import_weights(open_tensors(), naming, trunk_shapes(own), location, "image/pool/")
        weights = _mean_pooling(own) | found
        if config.grid != own.grid:
            positions = resampled_positions(weights["image/positions"], own, config)
            weights["image/positions"] = np.asarray(positions)
        return weights

    return Backbone(config, read, resample=image.resample)


def _of_transformers(location: Location, stored: dict[str, Any], vision: dict[str, Any]) -> _Stored:
    with parsing(f"{location}/config.json"):
        config = hf.read_image_tower(location, vision)
        text = (stored.get("text_config") or {}) if stored.get("model_type") == "siglip" else {}
        image = hf.read_image_spec(location, config.size, text.get("vocab_size"))

    def open_tensors() -> Tensors:
        # Of a larger model, the other parts' shards are not fetched.
        found = find_safetensors(location, "model", bool if vision is stored else PREFIX.match)
        return {PREFIX.sub("", name, count=1): tensor for name, tensor in found.items()}

    return config, image, _without("vision_model.", hf_names.NAMING), open_tensors


def _of_timm(location: Location, stored: dict[str, Any], named: re.Match[str]) -> _Stored:
    with parsing(f"{location}/config.json"):
        pixels = stored.get("pretrained_cfg", {})
        require_settings(location, pixels, open_clip.PIXEL_SETTINGS)
        size = pixels.get("input_size", [int(named[3])])[-1]
        config = ImageTowerConfig(size, int(named[2]), *VARIANTS[TIMM_VARIANTS[named[1]]])
        image = ImageSpec(size, pixels.get("interpolation", "bicubic"))

    def open_tensors() -> Tensors:  # but a classifier's
        return find_safetensors(location, "model", lambda name: not name.startswith("head."))

    return config, image, _without("visual.trunk.", open_clip.NAMING), open_tensors


def _without(prefix: str, naming: Naming) -> Naming:
    names = {ours: theirs.removeprefix(prefix) for ours, theirs in naming.names.items()}
    return dataclasses.replace(naming, names=names)


def _mean_pooling(config: ImageTowerConfig) -> dict[str, np.ndarray]:
    """With these, and fresh weights for the rest, attention pooling is the patches' mean.

    So a tower that was saved without its head is of use even when locked, and can learn one if not.
    """
    width, identity = config.width, np.eye(config.width, dtype=np.float32)
    return {
        "image/pool/probe": np.zeros((1, width), np.float32),
        "image/pool/attention/value/kernel": identity,
        "image/pool/attention/out/kernel": identity,
        "image/pool/mlp/down/kernel": np.zeros((config.mlp_dim, width), np.float32),
        "image/pool/mlp/down/bias": np.zeros(width, np.float32),
    }
