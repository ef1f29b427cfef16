"""big_vision's .npz checkpoints. They hold only tensors, so the sizes are read off the shapes."""

import math

from siglip_jax.checkpoints.foreign import Checkpoint, naflex_error
from siglip_jax.checkpoints.location import Folder
from siglip_jax.checkpoints.naming import Naming, nest
from siglip_jax.checkpoints.released_tokenizers import read_released_tokenizer
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.checkpoints.tensors import Tensors, open_npz
from siglip_jax.data.images import ImageSpec
from siglip_jax.errors import UserError
from siglip_jax.models.config import ImageTowerConfig, ModelConfig, TextTowerConfig
from siglip_jax.storage import Path

IMAGE_ENCODER, TEXT_ENCODER = "img/Transformer/", "txt/Encoder_0/"
TRAINER_STATE = ("opt/", "chrono/")

_ATTENTION = "MultiHeadDotProductAttention_0/"
_ATTENTION_AND_MLP = {
    **{f"attention/{part}": f"{_ATTENTION}{part}/" for part in ("query", "key", "value", "out")},
    "mlp/up": "MlpBlock_0/Dense_0/",
    "mlp/down": "MlpBlock_0/Dense_1/",
}
_LAYER = {"attention_norm": "LayerNorm_0/", "mlp_norm": "LayerNorm_1/", **_ATTENTION_AND_MLP}
_POOL = {"probe": "probe", "mlp_norm": "LayerNorm_0/", **_ATTENTION_AND_MLP}


def _naming(tensors: Tensors) -> Naming:
    names = {
        "log_scale": "t",
        "bias": "b",
        "image/patches": "img/embedding/",
        "image/positions": "img/pos_embedding",
        **nest("image/layers", _layer_prefix(tensors, IMAGE_ENCODER), _LAYER),
        "image/norm": f"{IMAGE_ENCODER}encoder_norm/",
        **nest("image/pool", "img/MAPHead_0/", _POOL),
        "text/tokens": "txt/Embed_0/embedding",
        "text/positions": "txt/pos_embedding",
        **nest("text/layers", _layer_prefix(tensors, TEXT_ENCODER), _LAYER),
        "text/norm": f"{TEXT_ENCODER}encoder_norm/",
        "text/head": "txt/head/",
    }
    return Naming(names, torch=False)


def open_big_vision(path: Path) -> Checkpoint:
    tensors = {
        name.removeprefix("params/"): tensor
        for name, tensor in open_npz(path).items()
        if not name.startswith(TRAINER_STATE)
    }
    try:
        if len(tensors["img/embedding/kernel"].shape) == 2:  # a linear layer, not a convolution
            raise naflex_error(path)
        config = _config(tensors)
    except KeyError as error:
        raise UserError(f"{path} is not a whole SigLIP model: it lacks {error.args[0]}") from None
    tokenizer = read_released_tokenizer(Folder(path.parent), config.text)
    spec = ModelSpec(config, ImageSpec(config.image.size, "bilinear"), tokenizer)
    return Checkpoint(spec, _naming(tensors), lambda: tensors)


def _config(tensors: Tensors) -> ModelConfig:
    patch = tensors["img/embedding/kernel"].shape[0]
    size = patch * math.isqrt(tensors["img/pos_embedding"].shape[1])
    if (patch, size) == (14, 378):  # trained at 384 px, of which 27 patches cover 378
        size = 384
    length = tensors["txt/pos_embedding"].shape[1]
    vocab_size = tensors["txt/Embed_0/embedding"].shape[0]
    return ModelConfig(
        ImageTowerConfig(size, patch, *_layer_sizes(tensors, IMAGE_ENCODER)),
        TextTowerConfig(length, vocab_size, *_layer_sizes(tensors, TEXT_ENCODER)),
    )


def _layer_prefix(tensors: Tensors, encoder: str) -> str:
    scanned = f"{encoder}encoderblock/"
    return (
        scanned if f"{scanned}LayerNorm_0/scale" in tensors else f"{encoder}encoderblock_{{layer}}/"
    )


def _layer_sizes(tensors: Tensors, encoder: str) -> tuple[int, int, int, int]:
    """Width, depth, heads and MLP width."""
    first = _layer_prefix(tensors, encoder).format(layer=0)
    query = f"{_ATTENTION}query/kernel"
    *stack, width, heads, _ = tensors[first + query].shape
    apart = sum(name.startswith(encoder) and name.endswith(query) for name in tensors)
    mlp_dim = tensors[f"{first}MlpBlock_0/Dense_0/kernel"].shape[-1]
    return width, stack[0] if stack else apart, heads, mlp_dim
