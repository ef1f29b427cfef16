"""Every weight of a model: its name, its shape and big_vision's initialiser for it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import initializers

from siglip_jax.models.config import ModelConfig, TowerConfig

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
    return {
        name: jax.ShapeDtypeStruct(parameter.shape, jnp.float32)
        for name, parameter in _model(config).items()
    }


def _model(config: ModelConfig) -> Parameters:
    image, text = config.image, config.text
    lecun = initializers.lecun_normal()
    return {
        "log_scale": Parameter((), initializers.constant(math.log(10))),
        "bias": Parameter((), initializers.constant(-10)),
        **_linear("image/patches", (3 * image.patch_size**2, image.width), lecun),
        **_transformer("image", image),
        "image/pool/probe": Parameter((1, image.width), initializers.xavier_uniform()),
        **_attention_and_mlp("image/pool", image),
        "text/tokens": _embeddings(text.vocab_size, text.width),
        **_transformer("text", text),
        **_linear("text/head", (text.width, image.width), lecun),
    }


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
