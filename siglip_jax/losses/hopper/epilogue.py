"""Runs a function of tiles, written in ordinary JAX, on the registers of a kernel.

Mosaic GPU has no [a, 1] arrays, lacks some functions, and spends tens of instructions on others.
So the function's jaxpr is replayed, with every array as large as the tile and with the functions
built from the three that the hardware has: 2^x, log₂ x and 1/√x, each good to about 2⁻²².
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal

_LOG2_E = math.log2(math.e)
_SMALL = 1 / 32  # Below this, four terms of a series are closer than the hardware's functions.


def _exp(x: Array) -> Array:
    return lax.exp2(x * _LOG2_E)


def _log1p(x: Array) -> Array:
    series = x * (1 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4))))
    return lax.select(lax.abs(x) < _SMALL, series, lax.log(1 + x))


def _expm1(x: Array) -> Array:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
    return lax.select(lax.abs(x) < _SMALL, series, _exp(x) - 1)


def _logistic(x: Array) -> Array:
    return lax.square(lax.rsqrt(1 + lax.exp2(x * -_LOG2_E)))


def _pow(x: Array, y: Any) -> Array:
    if not isinstance(y, Tracer) and y >= 0 and y % 1 == 0:
        return math.prod([x] * int(y), start=jnp.ones_like(x))
    return lax.exp2(lax.log(x) * (y * _LOG2_E))


def _select(which: Array, *cases: Array) -> Array:
    return lax.select_n(*jnp.broadcast_arrays(which, *cases))


_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_RULES: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "log1p": _log1p,
    "expm1": _expm1,
    "logistic": _logistic,
    "pow": _pow,
    "add_any": lax.add,
    "select_n": _select,
    "broadcast_in_dim": lambda x: x,
    "reduce_sum": lambda x: x.sum(1),
}


def replay(program: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of `program`, whose vector arguments come already broadcast to the tile.

    A sum over the tile stops at its rows, where it needs no other warp. It must be an output.
    """
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if primitive.name in _CALLS:
            results = replay(equation.params[_CALLS[primitive.name]], operands)
        elif primitive.name in _RULES:
            results = [_RULES[primitive.name](*operands)]
        else:
            results = [primitive.bind(*operands, **equation.params)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
