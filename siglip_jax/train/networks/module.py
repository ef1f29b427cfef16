"""A user's own NNX module as a network to train."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from siglip_jax.errors import UserError, require
from siglip_jax.inference.runtime import TOWERS, Tower
from siglip_jax.models.config import Compute
from siglip_jax.models.layers import Keys
from siglip_jax.models.weights import Weights
from siglip_jax.sharding import whole_sharding
from siglip_jax.train.objectives.objective import SCALE_AND_BIAS

_NOT_RANDOM = nnx.Not(nnx.RngState)


def named_arrays(module: nnx.Module, kind: Any = _NOT_RANDOM) -> dict[str, Any]:
    """By their paths, as in "encoder/layers/0/kernel"."""
    return {_name(path): x for path, x in jax.tree.leaves_with_path(nnx.state(module, kind))}


def with_arrays(state: nnx.State, arrays: dict[str, Any]) -> nnx.State:
    """`state` with those of `arrays` that it has a place for, each in the type that it had."""

    def replaced(path: Any, old: Any) -> Any:
        return arrays[name].astype(jnp.result_type(old)) if (name := _name(path)) in arrays else old

    return jax.tree.map_with_path(replaced, state)


class UserModule:
    """Its floating-point arrays are trained and stored in float32, whatever it computes in."""

    def __init__(self, module: nnx.Module, example: dict[Tower, Any]):
        """`example` holds a few rows of each tower's input."""
        self._graph, state = nnx.split(module)
        self._state = jax.eval_shape(lambda: state)
        arrays = {name: jax.eval_shape(_widened, x) for name, x in named_arrays(module).items()}
        self._parameters = {n for n in named_arrays(module, nnx.Param) if _is_float(arrays[n])}
        if hasattr(module, "objective"):
            raise UserError("rename the model's `objective`: terms use that name")
        for name in SCALE_AND_BIAS:
            require(
                not hasattr(module, name)
                or (name in self._parameters and arrays[name].shape == ()),
                f"the model's `{name}` must be a scalar nnx.Param, since the logits use it as "
                "exp(log_scale) · cosine + bias; rename it if it is anything else",
            )
        self.shapes = dict.fromkeys(SCALE_AND_BIAS, jax.ShapeDtypeStruct((), "float32")) | arrays
        self.width = self._checked_width(example)

    def init(self, key: Array) -> Weights:
        return {"log_scale": jnp.log(10.0), "bias": jnp.float32(-10)}

    def is_parameter(self, name: str) -> bool:
        return name in self._parameters

    def build(self, weights: Weights, compute: Compute, key: Array | None = None) -> nnx.Module:
        if compute.mesh and compute.mesh.shape["fsdp"] > 1:
            # Left to itself, XLA would split the activations to suit the sharded weights.
            weights = lax.with_sharding_constraint(weights, whole_sharding(compute.mesh))
        state = with_arrays(self._state, weights)
        return nnx.merge(self._graph, _reseeded(state, jax.random.key(0) if key is None else key))

    def encode(
        self, model: nnx.Module, tower: str, inputs: Any, keys: Keys, valid: Array | None = None
    ) -> tuple[Array, Weights]:
        graph, state = nnx.split(model)
        number = TOWERS.index(tower)
        key = jax.random.key(0) if keys is None else jax.random.fold_in(keys[0], number)
        model = nnx.merge(graph, _reseeded(state, key))  # a copy, which the call may change
        if keys is None:
            model.eval()
        elif valid is None:
            model.set_attributes(use_running_average=True, raise_if_not_found=False)
        before = named_arrays(model)
        embeddings = getattr(model, f"encode_{tower}")(inputs)
        running = {
            name: _widened(array)
            for name, array in named_arrays(model).items()
            if name in before and array is not before[name] and name not in self._parameters
        }
        return embeddings, running

    def _checked_width(self, example: dict[Tower, Any]) -> int:
        def embedded(tower: Tower, weights: Weights, inputs: Any) -> Array:
            return self.encode(self.build(weights, Compute()), tower, inputs, None)[0]

        shapes, widths = functools.partial(jax.tree.map, lambda x: list(x.shape)), set()
        for tower, inputs in example.items():
            result = jax.eval_shape(functools.partial(embedded, tower), self.shapes, inputs)
            rows, shape = len(jax.tree.leaves(inputs)[0]), list(getattr(result, "shape", []))
            require(
                len(shape) == 2 and shape[0] == rows,
                f"encode_{tower} must give one array of [rows, width], but for {shapes(inputs)} it "
                f"gave {shapes(result)}; if the items are batches already, pass iter(data)",
            )
            widths.add(shape[1])
        require(len(widths) == 1, f"the image and text embeddings differ in width: {widths}")
        return widths.pop()


def _reseeded(state: nnx.State, key: Array) -> nnx.State:
    """A copy whose random streams follow from `key`, so that no checkpoint needs to hold them."""
    keys, counts, rest = nnx.split_state(state, nnx.RngKey, nnx.RngCount, ...)
    old, structure = jax.tree.flatten(keys)
    new = [jax.random.split(jax.random.fold_in(key, i), x.shape) for i, x in enumerate(old)]
    zeros = jax.tree.map(lambda count: jnp.zeros(count.shape, count.dtype), counts)
    copied = jax.tree.map(lambda array: array, rest)
    return nnx.merge_state(jax.tree.unflatten(structure, new), zeros, copied)


def _name(path: Any) -> str:
    return "/".join(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _widened(array: Array) -> Array:
    array = jnp.asarray(array)
    return array.astype(jnp.float32) if _is_float(array) else array
