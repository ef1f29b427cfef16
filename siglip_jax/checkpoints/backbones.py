"""Single towers from transformers' checkpoints: SigLIP's, ResNet, ViT, MAE and DINOv2, and BERT."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from siglip_jax.checkpoints import backbone_names
from siglip_jax.checkpoints.files import parsing, read_json, read_tokenizer_json
from siglip_jax.checkpoints.foreign import Backbone, naflex_error, require_settings
from siglip_jax.checkpoints.hf import TOWER_KEYS
from siglip_jax.checkpoints.location import Location, locate, required
from siglip_jax.checkpoints.naming import Naming, import_weights
from siglip_jax.checkpoints.other_models import (
    IMAGE_BACKBONES,
    TEXT_BACKBONES,
    describe,
    find_config,
    is_naflex,
)
from siglip_jax.checkpoints.siglip_towers import open_siglip_tower
from siglip_jax.checkpoints.tensors import Tensor, Tensors, find_safetensors
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.models.config import BertConfig, ResNetConfig, VitConfig
from siglip_jax.models.towers.bert import PAD_ID
from siglip_jax.models.weights import trunk_shapes

# The parts of these checkpoints that only their pre-training task used.
UNUSED = ("classifier.", "pooler.", "decoder.", "cls.", "embeddings.mask_token")


def open_image_backbone(name: str, size: int | None, projection: int) -> Backbone:
    """Without a `size`, SigLIP's tower has its own and the others 224. It has no `projection`."""
    location, stored = _open(name)
    if tower := open_siglip_tower(location, stored, size):
        return tower
    if is_naflex(stored):
        raise naflex_error(location)
    _require_kind(name, stored, (*IMAGE_BACKBONES, "siglip_vision_model"))
    processor = read_json(required(location, "preprocessor_config.json"))
    with parsing(name):
        common = {
            "size": size or 224,
            "projection": projection,
            "pixel_mean": processor["image_mean"],
            "pixel_std": processor["image_std"],
        }
        return (_resnet if stored["model_type"] == "resnet" else _vit)(location, stored, common)


def open_text_backbone(name: str, length: int) -> Backbone:
    location, stored = _open(name)
    _require_kind(name, stored, TEXT_BACKBONES)
    plain = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    require_settings(name, stored, plain | {"layer_norm_eps": 1e-12, "pad_token_id": PAD_ID})
    with parsing(name):
        if length > (longest := stored["max_position_embeddings"]):
            raise UserError(f"{name} reads at most {longest} tokens, not {length}")
        config = BertConfig(length, stored["vocab_size"], **_transformer_sizes(stored))
    backend = read_tokenizer_json(required(location, "tokenizer.json"))
    backend.enable_truncation(length)
    backend.enable_padding(length=length, pad_id=PAD_ID, pad_token=backend.id_to_token(PAD_ID))

    def adapt(tensors: Tensors) -> None:
        # Every token is in the first segment, so that segment's embedding joins the positions'.
        segment = tensors.pop("embeddings.token_type_embeddings.weight").read()[0]
        positions = tensors.pop("embeddings.position_embeddings.weight").read()[:length]
        tensors["positions"] = _tensor(positions + segment)

    read = _reader(location, config, backbone_names.BERT, adapt)
    return Backbone(config, read, Tokenizer(backend))


def _resnet(location: Location, stored: dict[str, Any], common: dict[str, Any]) -> Backbone:
    strides = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    require_settings(
        location, stored, {"layer_type": "bottleneck", "hidden_act": "relu", **strides}
    )
    sizes = stored["embedding_size"], stored["hidden_sizes"], stored["depths"]
    config = ResNetConfig(**common, **dict(zip(("stem", "widths", "depths"), sizes, strict=True)))
    read = _reader(location, config, backbone_names.resnet(config), lambda _: None)
    return Backbone(config, read)


def _vit(location: Location, stored: dict[str, Any], common: dict[str, Any]) -> Backbone:
    require_settings(
        location, stored, {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}
    )
    is_dino = stored["model_type"] == "dinov2"
    config = VitConfig(
        **common,
        **_transformer_sizes(stored),
        patch_size=stored["patch_size"],
        norm_epsilon=stored["layer_norm_eps"],
        layer_scale=is_dino,
    )

    def adapt(tensors: Tensors) -> None:
        positions = tensors.pop("embeddings.position_embeddings").read()[0].astype(np.float32)
        tensors["class"] = _tensor(tensors.pop("embeddings.cls_token").read()[0, 0] + positions[0])
        side = round(np.sqrt(len(positions) - 1))
        stretch = _bicubic_matrix(side, config.grid)
        grid = np.einsum(
            "ai,bj,ijw->abw", stretch, stretch, positions[1:].reshape(side, side, -1), optimize=True
        )
        tensors["positions"] = _tensor(grid.reshape(config.length, -1))

    naming = backbone_names.DINOV2 if is_dino else backbone_names.VIT
    return Backbone(config, _reader(location, config, naming, adapt))


def _open(name: str) -> tuple[Location, dict[str, Any]]:
    location = locate(name)
    path = find_config(location)
    if path.name != "config.json":
        raise UserError(
            f"{name} has two towers, and is not in transformers' format; start from it with "
            f"--init {name}, and add --init_text false to take only its image tower"
        )
    return location, read_json(path)


def _require_kind(name: str, stored: dict[str, Any], kinds: tuple[str, ...]) -> None:
    if stored.get("model_type") not in kinds:
        raise UserError(
            f"{name} is {describe(stored)}, but this tower takes {', '.join(kinds)}, "
            "in transformers' format"
        )


def _transformer_sizes(stored: dict[str, Any]) -> dict[str, Any]:
    if ratio := stored.get("mlp_ratio"):
        stored = stored | {"intermediate_size": int(stored["hidden_size"] * ratio)}
    return {ours: stored[theirs] for ours, theirs in TOWER_KEYS.items()}


def _reader(
    location: Location, config: Any, naming: Naming, adapt: Callable[[Tensors], None]
) -> Callable[[], dict[str, np.ndarray]]:
    def read() -> dict[str, np.ndarray]:
        found = {
            _plain_name(n): tensor for n, tensor in find_safetensors(location, "model").items()
        }
        tensors = {name: tensor for name, tensor in found.items() if not name.startswith(UNUSED)}
        with parsing(str(location)):
            adapt(tensors)
        return import_weights(tensors, naming, trunk_shapes(config), location)

    return read


def _plain_name(name: str) -> str:
    """Without the prefix that a task head adds, or TensorFlow's names for a norm's weights."""
    name = re.sub(r"^(resnet|vit|dinov2|bert)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _tensor(values: np.ndarray) -> Tensor:
    return Tensor(values.shape, lambda: values)


def _bicubic_matrix(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """[new, old]: PyTorch's resampling, by which these models' positions reach other sizes."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    x = np.abs(centres[:, None] - taps)
    weights = np.where(
        x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    )
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])
