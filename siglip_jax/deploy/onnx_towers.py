"""Each kind of tower as an ONNX graph.

They are written out, not traced from JAX, so that a runtime finds whole layer norms, GELUs and
products with constant kernels, for which it has fast kernels.
"""

from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto

from siglip_jax.deploy.onnx_graph import Graph, Value
from siglip_jax.deploy.onnx_transformer import Arrays, Transformer
from siglip_jax.errors import require
from siglip_jax.inference.onnx_runtime import INPUT_NAMES
from siglip_jax.inference.runtime import Tower, example_input
from siglip_jax.models.config import (
    BertConfig,
    Convolution,
    ImageTowerConfig,
    ModelConfig,
    ResNetConfig,
    TextTowerConfig,
    VitConfig,
)
from siglip_jax.models.parameters import under
from siglip_jax.models.towers.bert import PAD_ID
from siglip_jax.models.towers.resnet import NORM_EPSILON
from siglip_jax.storage import Path


def write_tower(
    folder: Path,
    config: ModelConfig,
    weights: Arrays,
    tower: Tower,
    new_graph: Callable[[BinaryIO, str], Graph] = Graph,
) -> Path:
    """Writes TOWER.onnx, which it returns, and TOWER.weights."""
    path, sizes = folder / f"{tower}.onnx", getattr(config, tower)
    require(
        type(sizes) in BUILDERS,
        f"the ONNX exporter does not know the {tower} tower {sizes.kind!r}; use stablehlo",
    )
    with open(path.with_suffix(".weights"), "wb") as file:
        graph = new_graph(file, f"{tower}.weights")
        embeddings = BUILDERS[type(sizes)](graph, under(tower, weights), sizes, INPUT_NAMES[tower])
        unit = graph.op("LpNormalization", embeddings)
        graph.output("embeddings", unit, ["batch", config.width])
    path.write_bytes(graph.serialise(INPUT_NAMES[tower], example_input(config, tower)))
    return path


def _siglip_image(graph: Graph, weights: Arrays, config: ImageTowerConfig, pixels: Value) -> Value:
    net = Transformer(graph, weights, config, config.length)
    x = net.rows(_embed_patches(net, config, _standardised(graph, pixels, (0.5,), (0.5,))))
    x = net.norm("norm", net.layers(x, config.depth))
    pooled = net.pool("pool/attention", weights["pool/probe"], x)
    return graph.op("Add", pooled, net.mlp("pool/mlp", net.norm("pool/mlp_norm", pooled)))


def _vit(graph: Graph, weights: Arrays, config: VitConfig, pixels: Value) -> Value:
    net = Transformer(graph, weights, config, config.length + 1)
    x = _standardised(graph, pixels, config.pixel_mean, config.pixel_std)
    x = _embed_patches(net, config, x)
    one_each = graph.op("Concat", graph.op("Shape", x, end=1), [1, 1], axis=0)
    x = graph.op("Concat", x, graph.op("Expand", weights["class"], one_each), axis=1)
    return net.linear("head", net.norm("norm", net.last_position(net.rows(x))))


def _resnet(graph: Graph, weights: Arrays, config: ResNetConfig, pixels: Value) -> Value:
    def layer(x: Value, shape: Convolution) -> Value:
        """With its batch norm folded in."""
        name, side, inputs, outputs, stride = shape
        gain = weights[f"{name}/scale"] / np.sqrt(weights[f"{name}/running_var"] + NORM_EPSILON)
        kernel = (weights[f"{name}/kernel"] * gain).reshape(side, side, inputs, outputs)
        bias = weights[f"{name}/bias"] - weights[f"{name}/running_mean"] * gain
        return graph.convolution(x, kernel.transpose(3, 2, 0, 1), bias, stride)

    (stem,), *blocks = config.blocks()
    x = _standardised(graph, pixels, config.pixel_mean, config.pixel_std)
    x = graph.op("Relu", layer(graph.op("Transpose", x, perm=[0, 3, 1, 2]), stem))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for reduce, mix, expand, *shortcut in blocks:
        y = layer(graph.op("Relu", layer(graph.op("Relu", layer(x, reduce)), mix)), expand)
        x = graph.op("Relu", graph.op("Add", y, layer(x, shortcut[0]) if shortcut else x))
    features = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    return graph.linear("head", features, weights["head/kernel"], weights["head/bias"])


def _siglip_text(graph: Graph, weights: Arrays, config: TextTowerConfig, tokens: Value) -> Value:
    net = Transformer(graph, weights, config, config.length)
    return net.linear("head", net.norm("norm", net.last_position(_embed_tokens(net, tokens))))


def _bert(graph: Graph, weights: Arrays, config: BertConfig, tokens: Value) -> Value:
    net = Transformer(graph, weights, config, config.length)
    padding = graph.op("Unsqueeze", graph.op("Equal", tokens, np.int32(PAD_ID)), [1, 2])
    mask = graph.op("Where", padding, np.finfo(np.float32).min, 0.0)
    x = net.layers(net.norm("norm", _embed_tokens(net, tokens)), config.depth, mask)
    return net.linear("head", net.position(x, 0))


def _standardised(
    graph: Graph, pixels: Value, mean: tuple[float, ...], std: tuple[float, ...]
) -> Value:
    floats = graph.op("Cast", pixels, to=TensorProto.FLOAT)
    return graph.op("Div", graph.op("Sub", floats, np.multiply(mean, 255)), np.multiply(std, 255))


def _embed_patches(net: Transformer, config: ImageTowerConfig, x: Value) -> Value:
    """[n, size, size, 3] to [n, patches, width]."""
    grid, patch = config.grid, config.patch_size
    x = net.op("Slice", x, [0, 0], [grid * patch] * 2, [1, 2])
    x = net.op("Reshape", x, [-1, patch, grid, patch * 3])
    x = net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1, 3]), [-1, patch * patch * 3])
    x = net.op("Reshape", net.linear("patches", x), [-1, config.length, config.width])
    return net.op("Add", x, net.weights["positions"])


def _embed_tokens(net: Transformer, tokens: Value) -> Value:
    looked_up = net.graph.lookup(net.weights["tokens"], tokens)
    return net.rows(net.op("Add", looked_up, net.weights["positions"]))


BUILDERS: dict[type, Callable[[Graph, Arrays, Any, Value], Value]] = {
    ImageTowerConfig: _siglip_image,
    VitConfig: _vit,
    ResNetConfig: _resnet,
    TextTowerConfig: _siglip_text,
    BertConfig: _bert,
}
