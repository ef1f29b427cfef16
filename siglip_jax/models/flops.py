"""One example's forward FLOPs: the matrix products and convolutions in a trace of its tower."""

import functools
import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from siglip_jax.models.config import PLAIN, Compute, ModelConfig, TowerConfig
from siglip_jax.models.parameters import Scope
from siglip_jax.models.towers.base import build_tower, tower_shapes

EXAMPLE, TRAINED = 1, 2  # bits, for what a value depends on
Counts = dict[str, float]


def image_flops(config: ModelConfig, compute: Compute = PLAIN) -> float:
    return _flops(config.image, config.width, compute)["all"]


def text_flops(config: ModelConfig) -> float:
    return _flops(config.text, config.width, PLAIN)["all"]


def input_flops(tower: TowerConfig, compute: Compute, adapters: bool) -> float:
    """The first products of a tower, whose inputs depend on nothing that is trained.

    With `adapters` in its layers and all else frozen, that includes the first query, key and value.
    """
    return _flops(tower, tower.embedding_width, compute, adapters)["first"]


def _flops(tower: TowerConfig, width: int, compute: Compute, adapters: bool = False) -> Counts:
    jaxpr, names = _trace(tower, width, compute.patch_drop if tower.side == "image" else 0)
    trained = [not adapters or ("/layers/" in name and name.endswith("/kernel")) for name in names]
    flops = {"all": 0.0, "first": 0.0}
    _count(jaxpr, [EXAMPLE, *(TRAINED * is_trained for is_trained in trained)], flops)
    return flops


@functools.cache
def _trace(tower: TowerConfig, width: int, patch_drop: float) -> tuple[Jaxpr, list[str]]:
    """Its arguments are one example, and then the weights of these names."""
    shapes = tower_shapes(tower, width)
    compute = Compute(patch_drop=patch_drop, unroll=True, fused_attention=False)

    def run(inputs: jax.Array, *arrays: jax.Array) -> jax.Array:
        weights = Scope(dict(zip(shapes, arrays, strict=True))) / tower.side
        keys = jax.random.key(0)[None] if patch_drop else None
        return build_tower(weights, tower, compute, width)(inputs, keys)

    return jax.make_jaxpr(run)(tower.example()[None], *shapes.values()).jaxpr, list(shapes)


def _count(jaxpr: Any, arguments: list[int], flops: Counts, repeats: int = 1) -> list[int]:
    """Adds to `flops`. Given what the arguments depend on, returns what the results depend on."""
    depends = dict(zip(map(id, jaxpr.invars), arguments, strict=False))
    for equation in jaxpr.eqns:
        inputs = [depends.get(id(value), 0) for value in equation.invars]
        outputs = [functools.reduce(int.__or__, inputs, 0)] * len(equation.outvars)
        # Products of weights alone, such as the pooling probe's query, serve the whole batch.
        if (terms := _terms(equation)) and outputs[0] & EXAMPLE:
            own = 2 * terms * equation.outvars[0].aval.size
            flops["all"] += repeats * own
            flops["first"] += own if EXAMPLE in inputs and not inputs[0] & inputs[1] else 0
        for inner in jaxprs_in_params(equation.params):  # of a `jit`, or a scan of some length
            outputs = _count(inner, inputs, flops, repeats * equation.params.get("length", 1))
        depends.update(zip(map(id, equation.outvars), outputs, strict=False))
    return [depends.get(id(value), 0) for value in jaxpr.outvars]


def _terms(equation: Any) -> int:
    """How many products add up to each element of its result."""
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    axes, shape = equation.params["dimension_numbers"], equation.invars[1].aval.shape
    summed = axes[0][1] if equation.primitive.name == "dot_general" else axes.rhs_spec[1:]
    return math.prod(shape[axis] for axis in summed)
