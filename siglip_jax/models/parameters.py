"""Every weight of a model: its name, its shape and big_vision's initialiser for it."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import initializers

from siglip_jax.models.config import (
    ImageTowerConfig,
    ModelConfig,
    ResNetConfig,
    TextTowerConfig,
    TowerConfig,
    VitConfig,
)

# Flat and float32. Layers are stacked on a leading axis under "image/layers/" and "text/layers/".
# Exactly the matrices that take weight decay end in "/kernel", and each is [in, out].
Weights = dict[str, jax.Array]


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    initializer: initializers.Initializer


Parameters = dict[str, Parameter]


def init_weights(config: ModelConfig, key: jax.Array) -> Weights:
    """Fresh weights, with t = 10 and b = −10."""
    parameters = _model(config)
    keys = jax.random.split(key, len(parameters))
    return {
        name: initializer(keys[index], shape, jnp.float32)
        for index, (name, (shape, initializer)) in enumerate(parameters.items())
    }


def weight_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    return _shapes(_model(config))


def trunk_shapes(tower: TowerConfig | ResNetConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """Of one tower without its projection head."""
    return _shapes(_text(tower) if isinstance(tower, TextTowerConfig) else _image(tower))


def _shapes(parameters: Parameters) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(p.shape, jnp.float32) for name, p in parameters.items()}


def _model(config: ModelConfig) -> Parameters:
    image, text = config.image, config.text
    # Orthogonal, so that a head as wide as a pretrained tower keeps all its similarities.
    image_head = _linear("image/head", (image.width, config.width), initializers.orthogonal())
    return {
        "log_scale": Parameter((), initializers.constant(math.log(10))),
        "bias": Parameter((), initializers.constant(-10)),
        **_image(image),
        **({} if image.kind == "siglip" else image_head),
        **_text(text),
        **_linear("text/head", (text.width, config.width), initializers.lecun_normal()),
    }


def _image(image: ImageTowerConfig | ResNetConfig) -> Parameters:
    if isinstance(image, ResNetConfig):
        return _resnet(image)
    patches = 3 * image.patch_size**2, image.width
    parameters = _linear("image/patches", patches, initializers.lecun_normal())
    parameters |= _transformer("image", image)
    if not isinstance(image, VitConfig):
        parameters["image/pool/probe"] = Parameter((1, image.width), initializers.xavier_uniform())
        return parameters | _attention_and_mlp("image/pool", image)
    parameters["image/class"] = Parameter((image.width,), initializers.normal(0.02))
    if image.layer_scale:
        gain = Parameter((image.depth, image.width), initializers.ones)
        parameters |= {"image/layers/attention_gain": gain, "image/layers/mlp_gain": gain}
    return parameters


def _text(text: TextTowerConfig) -> Parameters:
    return {"text/tokens": _embeddings(text.vocab_size, text.width), **_transformer("text", text)}


def _resnet(image: ResNetConfig) -> Parameters:
    parameters: Parameters = {}
    for name, side, inputs, outputs, *_ in itertools.chain(*image.blocks()):
        # Each block starts as the identity.
        scale = initializers.zeros if name.endswith("expand") else initializers.ones
        parameters |= {
            f"image/{name}/kernel": Parameter(
                (side**2 * inputs, outputs), initializers.he_normal()
            ),
            f"image/{name}/scale": Parameter((outputs,), scale),
            f"image/{name}/bias": Parameter((outputs,), initializers.zeros),
            f"image/{name}/running_mean": Parameter((outputs,), initializers.zeros),
            f"image/{name}/running_var": Parameter((outputs,), initializers.ones),
        }
    return parameters


def _transformer(name: str, tower: TowerConfig) -> Parameters:
    return {
        f"{name}/positions": _embeddings(tower.length, tower.width),
        **_norm(f"{name}/layers/attention_norm", (tower.depth, tower.width)),
        **_attention_and_mlp(f"{name}/layers", tower, stack=(tower.depth,)),
        **_norm(f"{name}/norm", (tower.width,)),
    }


def _attention_and_mlp(name: str, tower: TowerConfig, stack: tuple[int, ...] = ()) -> Parameters:
    width, hidden = tower.width, tower.mlp_dim
    xavier = initializers.xavier_uniform(batch_axis=tuple(range(len(stack))))
    nearly_zero = initializers.normal(1e-6)
    parameters: Parameters = {}
    for part in ("query", "key", "value", "out"):
        parameters |= _linear(f"{name}/attention/{part}", (*stack, width, width), xavier)
    return {
        **parameters,
        **_norm(f"{name}/mlp_norm", (*stack, width)),
        **_linear(f"{name}/mlp/up", (*stack, width, hidden), xavier, nearly_zero),
        **_linear(f"{name}/mlp/down", (*stack, hidden, width), xavier, nearly_zero),
    }


def _linear(
    name: str,
    shape: tuple[int, ...],
    kernel: initializers.Initializer,
    bias: initializers.Initializer = initializers.zeros,
) -> Parameters:
    return {
        f"{name}/kernel": Parameter(shape, kernel),
        f"{name}/bias": Parameter((*shape[:-2], shape[-1]), bias),
    }


def _norm(name: str, shape: tuple[int, ...]) -> Parameters:
    return {
        f"{name}/scale": Parameter(shape, initializers.ones),
        f"{name}/bias": Parameter(shape, initializers.zeros),
    }


def _embeddings(rows: int, width: int) -> Parameter:
    return Parameter((rows, width), initializers.normal(width**-0.5))
