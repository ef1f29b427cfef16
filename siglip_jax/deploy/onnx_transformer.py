"""The layers of `models/transformer.py` and `models/attention.py`, as ONNX operators.

Activations are rows [n·l, w]: n examples, l positions, h heads of width d, w = h·d.
"""

from collections.abc import Mapping

import numpy as np

from siglip_jax.deploy.onnx_graph import Graph, Value
from siglip_jax.models.config import TransformerConfig

Arrays = Mapping[str, np.ndarray]


class Transformer:
    """`weights` are one tower's. The methods' `name`s are prefixes, such as "layers/3/mlp"."""

    def __init__(self, graph: Graph, weights: Arrays, config: TransformerConfig, length: int):
        self.graph, self.op = graph, graph.op
        self.config, self.length = config, length
        self.head_width = config.width // config.heads
        self.weights = dict(weights) | {
            name.replace("layers/", f"layers/{index}/"): layer
            for name, stacked in weights.items()
            if name.startswith("layers/")
            for index, layer in enumerate(stacked)
        }

    def layers(self, x: Value, count: int, mask: Value | None = None) -> Value:
        """The first `count`. `mask` [n, 1, 1, l] is added to the attention scores."""
        for index in range(count):
            name = f"layers/{index}"
            if self.config.style.norm_after:
                attended = self.attention(f"{name}/attention", x, mask)
                x = self.norm(f"{name}/attention_norm", self.op("Add", x, attended))
                x = self.norm(f"{name}/mlp_norm", self.op("Add", x, self.mlp(f"{name}/mlp", x)))
            else:
                normed = self.norm(f"{name}/attention_norm", x)
                x = self._add_branches(name, x, self.attention(f"{name}/attention", normed, mask))
        return x

    def last_position(self, x: Value) -> Value:
        """[n, w] after all layers, which needs little of the last."""
        name = f"layers/{self.config.depth - 1}"
        x = self.layers(x, self.config.depth - 1)
        normed = self.norm(f"{name}/attention_norm", x)
        attended = self.pool(f"{name}/attention", self.position(normed, -1), normed)
        return self._add_branches(name, self.position(x, -1), attended)

    def position(self, x: Value, index: int) -> Value:
        return self.op("Gather", self._by_example(x), index % self.length, axis=1)

    def rows(self, x: Value) -> Value:
        return self.op("Reshape", x, [-1, self.config.width])

    def norm(self, name: str, x: Value) -> Value:
        scale, bias = self.weights[f"{name}/scale"], self.weights[f"{name}/bias"]
        return self.op("LayerNormalization", x, scale, bias, epsilon=self.config.style.epsilon)

    def linear(self, name: str, x: Value, gain: float | np.ndarray = 1.0) -> Value:
        kernel, bias = self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]
        return self.graph.linear(name, x, kernel * gain, bias * gain)

    def mlp(self, name: str, x: Value) -> Value:
        approximate = "none" if self.config.style.exact_gelu else "tanh"
        hidden = self.op("Gelu", self.linear(f"{name}/up", x), approximate=approximate)
        return self.linear(f"{name}/down", hidden, self._gain(name))

    def attention(self, name: str, x: Value, mask: Value | None) -> Value:
        # One product for all three, with the scores' scale in the query and no bias in the key.
        gains = {"query": self.head_width**-0.5, "key": 1, "value": 1}
        kernel = np.hstack([self.weights[f"{name}/{p}/kernel"] * g for p, g in gains.items()])
        gains["key"] = 0
        bias = np.hstack([self.weights[f"{name}/{p}/bias"] * g for p, g in gains.items()])
        projected = self.graph.linear(f"{name}/in", x, kernel, bias)
        heads = self.op(
            "Reshape", projected, [-1, self.length, 3 * self.config.heads, self.head_width]
        )
        query, key, value = self.graph.op_with_outputs(
            3, "Split", self._swap(heads, 0, 2, 1, 3), axis=1, num_outputs=3
        )
        scores = self.op("MatMul", query, self._swap(key, 0, 1, 3, 2))
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores)
        mixed = self._swap(self.op("MatMul", weights, value), 0, 2, 1, 3)
        return self.linear(f"{name}/out", self.rows(mixed), self._gain(name))

    def pool(self, name: str, probe: Value | np.ndarray, x: Value) -> Value:
        """As `Attention.pool`: `probe` [n or 1, w] attends to `x`, and no position is projected."""
        by_head = (-1, self.config.heads, self.head_width)
        keys, values = (
            self.weights[f"{name}/{part}/kernel"].reshape(by_head) for part in ("key", "value")
        )
        query = self.linear(f"{name}/query", self.op("Identity", probe), self.head_width**-0.5)
        folded = self._per_head(self.op("Reshape", query, by_head), keys.transpose(1, 2, 0))
        x = self._by_example(x)
        weights = self.op("Softmax", self.op("MatMul", folded, self._swap(x, 0, 2, 1)))
        mixed = self._per_head(self.op("MatMul", weights, x), values.transpose(1, 0, 2))
        mixed = self.op("Add", self.rows(mixed), self.weights[f"{name}/value/bias"])
        return self.linear(f"{name}/out", mixed, self._gain(name))

    def _per_head(self, x: Value, kernels: np.ndarray) -> Value:
        """[n, h, a] times [h, a, b]."""
        return self._swap(self.op("MatMul", self._swap(x, 1, 0, 2), kernels), 1, 0, 2)

    def _add_branches(self, name: str, x: Value, attended: Value) -> Value:
        x = self.op("Add", x, attended)
        return self.op("Add", x, self.mlp(f"{name}/mlp", self.norm(f"{name}/mlp_norm", x)))

    def _gain(self, branch: str) -> float | np.ndarray:
        return self.weights.get(f"{branch}_gain", 1.0)

    def _by_example(self, x: Value) -> Value:
        return self.op("Reshape", x, [-1, self.length, self.config.width])

    def _swap(self, x: Value, *axes: int) -> Value:
        return self.op("Transpose", x, perm=axes)
