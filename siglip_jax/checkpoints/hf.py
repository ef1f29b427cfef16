"""transformers' format, read and written."""

import functools
import shutil
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from siglip_jax.checkpoints.files import (
    check_version,
    parsing,
    read_json,
    read_tokenizer_json,
    write_json,
)
from siglip_jax.checkpoints.foreign import Checkpoint, require_settings
from siglip_jax.checkpoints.hf_names import NAMING
from siglip_jax.checkpoints.location import Location, required
from siglip_jax.checkpoints.naming import export_weights
from siglip_jax.checkpoints.other_models import is_two_tower_siglip, not_two_towers
from siglip_jax.checkpoints.released_tokenizers import GEMMA_VOCAB_SIZE, read_released_tokenizer
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.checkpoints.tensors import find_safetensors
from siglip_jax.data.images import FILTERS, ImageSpec
from siglip_jax.data.tokenizer import Tokenizer, fix_length
from siglip_jax.errors import UserError
from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.models.presets import PRESETS
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.writing import new_folder

# In config.json, marks a tokenizer.json that we wrote, and holds what else it needs.
OUR_SECTION = "siglip_jax"
FORMAT_VERSION = 1

TOWER_KEYS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_dim": "intermediate_size",
}
IMAGE_KEYS = {"size": "image_size", "patch_size": "patch_size", **TOWER_KEYS}
TEXT_KEYS = {"length": "max_position_embeddings", "vocab_size": "vocab_size", **TOWER_KEYS}
DEFAULTS = PRESETS["B/16"]  # for the keys that a config leaves out
LAYER_SETTINGS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
PIXEL_SETTINGS = {
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def open_hf(location: Location, config_file: Path) -> Checkpoint:
    stored = read_json(config_file)
    if not is_two_tower_siglip(stored):
        raise not_two_towers(location, stored)
    with parsing(config_file):
        image, text = stored.get("vision_config") or {}, stored.get("text_config") or {}
        config = ModelConfig(
            read_image_tower(location, image),
            TextTowerConfig(**_read_tower(location, text, TEXT_KEYS, DEFAULTS.text)),
        )
        if OUR_SECTION in stored:
            check_version(config_file, stored[OUR_SECTION], FORMAT_VERSION)
    tokenizer = _read_tokenizer(location, config.text, stored.get(OUR_SECTION))
    image_spec = read_image_spec(location, config.image.size, config.text.vocab_size)
    spec = ModelSpec(config, image_spec, tokenizer)
    return Checkpoint(spec, NAMING, functools.partial(find_safetensors, location, "model"))


def read_image_tower(location: Location, stored: dict[str, Any]) -> ImageTowerConfig:
    return ImageTowerConfig(**_read_tower(location, stored, IMAGE_KEYS, DEFAULTS.image))


def _read_tower(
    location: Location, stored: dict[str, Any], keys: dict[str, str], defaults: object
) -> dict[str, int]:
    require_settings(location, stored, LAYER_SETTINGS)
    return {ours: stored.get(theirs, getattr(defaults, ours)) for ours, theirs in keys.items()}


def _read_tokenizer(location: Location, text: TextTowerConfig, ours: dict | None) -> Tokenizer:
    if ours is None:
        return read_released_tokenizer(location, text)
    backend = read_tokenizer_json(required(location, "tokenizer.json"))
    # transformers saves a tokenizer with the padding and truncation of its last call.
    fix_length(backend, text.length, end=ours["end"], pad=ours["pad"])
    return Tokenizer(backend, strips_prompts=ours["strips_prompts"])


def read_image_spec(location: Location, size: int, vocab_size: int | None) -> ImageSpec:
    path = location.find("preprocessor_config.json", "processor_config.json")
    if path is None:  # a model saved without its processor
        return ImageSpec(size, "bilinear" if vocab_size == GEMMA_VOCAB_SIZE else "bicubic")
    stored = read_json(path)
    stored = stored.get("image_processor", stored)
    require_settings(path, stored, {**PIXEL_SETTINGS, "size": {"height": size, "width": size}})
    resample = stored.get("resample", FILTERS["bicubic"])
    for name, code in FILTERS.items():
        if code == resample:
            return ImageSpec(size, name)
    raise UserError(f"{path} has resample = {resample!r}; only 2 and 3 are supported")


def export_hf(spec: ModelSpec, weights: Mapping[str, Any], folder: PathLike) -> None:
    """Write a new folder for transformers' `AutoModel` and `AutoProcessor`."""
    if others := {spec.config.image.kind, spec.config.text.kind} - {"siglip"}:
        raise UserError(
            f"cannot export this model: transformers' SigLIP has no {min(others)} tower"
        )
    with new_folder(folder) as staging:
        write_json(staging / "config.json", _model_config(spec))
        write_json(staging / "preprocessor_config.json", _preprocessor_config(spec.image))
        write_json(staging / "tokenizer_config.json", _tokenizer_config(spec.tokenizer))
        (staging / "tokenizer.json").write_text(spec.tokenizer.backend.to_str())
        tensors = export_weights(weights, NAMING, spec.config)
        try:
            safetensors.numpy.save_file(tensors, staging / "model.safetensors", {"format": "pt"})
        except safetensors.SafetensorError as error:  # a full disk, for one
            raise UserError(f"could not write {folder}: {error}") from error
        # safetensors leaves its file readable by the owner alone.
        shutil.copymode(staging / "config.json", staging / "model.safetensors")


def _model_config(spec: ModelSpec) -> dict[str, Any]:
    def tower(config: object, keys: dict[str, str]) -> dict[str, Any]:
        return {theirs: getattr(config, ours) for ours, theirs in keys.items()} | LAYER_SETTINGS

    tokenizer = spec.tokenizer
    return {
        "model_type": "siglip",
        "architectures": ["SiglipModel"],
        "vision_config": tower(spec.config.image, IMAGE_KEYS),
        "text_config": {
            **tower(spec.config.text, TEXT_KEYS),
            "projection_size": spec.config.width,
            "bos_token_id": None,
            "eos_token_id": tokenizer.backend.token_to_id(tokenizer.end_token),
            "pad_token_id": tokenizer.backend.token_to_id(tokenizer.pad_token),
        },
        OUR_SECTION: {
            "format_version": FORMAT_VERSION,
            "end": tokenizer.end_token,
            "pad": tokenizer.pad_token,
            "strips_prompts": tokenizer.strips_prompts,
        },
    }


def _preprocessor_config(image: ImageSpec) -> dict[str, Any]:
    return {
        "processor_class": "SiglipProcessor",
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": image.size, "width": image.size},
        "resample": int(FILTERS[image.resample]),
        "do_convert_rgb": True,
        **PIXEL_SETTINGS,
    }


def _tokenizer_config(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "processor_class": "SiglipProcessor",
        # The generic class runs tokenizer.json as it is; a model's own class would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.end_token,
        "pad_token": tokenizer.pad_token,
        "split_special_tokens": True,
        "model_input_names": ["input_ids"],  # no attention mask
        "model_max_length": tokenizer.length,
        "padding": "max_length",
        "padding_side": "right",
        "truncation": True,
    }
