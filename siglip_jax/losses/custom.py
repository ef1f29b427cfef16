"""A loss of your own: `pair_loss`, and the check that its function can be applied tile by tile."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.errors import UserError
from siglip_jax.losses.pairwise import NAMES, tiled_loss

PairFunction = Callable[[Array, Array], Array]  # (logits, match) → each pair's loss

# These keep a tile's shape, but their results depend on the other pairs or on the tile's size.
_NOT_ELEMENTWISE = ("cum", "rev", "sort", "reduce_window", "dim_as_value")
_TILE = jax.export.symbolic_shape("rows, columns")


def pair_loss(function: PairFunction) -> Callable[..., Any]:
    """Makes a loss with `sigmoid_loss`'s signature, in linear memory, from the loss of one pair.

        L = (1/N) Σ_ij function(t·x_i·y_j + b, match_ij)

    >>> @pair_loss
    ... def hinge_loss(logits, match):
    ...     return jax.nn.relu(1 - jnp.where(match, logits, -logits))
    >>> float(hinge_loss(jnp.eye(4), jnp.eye(4), scale=2.0, bias=-1.5))
    0.5

    Args:
        function: takes float `logits` and a boolean `match` of the same shape, and returns each
            pair's loss. It sees one tile at a time, so it must be elementwise. JAX takes its
            derivative. It may close over constants, but not over traced values.

    Returns:
        The loss, which has the name, module and docstring of `function`.
    """
    hashable = function if isinstance(function, Hashable) else functools.partial(function)
    tiled = tiled_loss(_Masked(hashable))

    @functools.wraps(function, NAMES, updated=())
    def loss(*arguments: Any, **keywords: Any) -> Any:
        _check(function)
        return tiled(*arguments, **keywords)

    vars(loss)["__signature__"] = inspect.signature(tiled)
    return loss


@dataclasses.dataclass(frozen=True)
class _Masked:
    """Equal for the same function, so that `jit` compiles it once."""

    function: PairFunction

    def __call__(self, logits: Array, match: Array, valid: Array | bool) -> Array:
        # Selecting on both sides keeps whatever it makes of padding out of every derivative.
        losses = self.function(jnp.where(valid, logits, 0), match)
        return jnp.where(valid, losses.astype(logits.dtype), 0)


def _check(function: PairFunction) -> None:
    """Traces `function` anew, since a cached trace would not show what it closes over by now."""
    name = f"the pair function {getattr(function, '__name__', function)}"
    tile = jax.ShapeDtypeStruct(_TILE, jnp.float32), jax.ShapeDtypeStruct(_TILE, bool)
    try:
        program, result = jax.make_jaxpr(lambda *pairs: function(*pairs), return_shape=True)(*tile)
    except Exception as error:  # JAX has many kinds, for branches and shapes
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{name} failed on logits and match, two traced arrays of any size: {reason}"
        ) from error
    if getattr(result, "shape", None) != _TILE or not jnp.issubdtype(result.dtype, jnp.floating):
        got = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", result)
        raise UserError(f"{name} must return a float for each pair, [rows, columns], got {got}")
    if any(isinstance(value, jax.core.Tracer) for value in program.consts):
        raise UserError(
            f"{name} closes over a traced value, such as a learned margin, but may use only "
            "constants; learned values can enter the logits as scale, bias and bias_offsets"
        )
    if operation := next(_across_pairs(program), None):
        raise UserError(
            f"{name} must be elementwise, since it sees one tile of the logits at a time, but its "
            f"{operation} depends on other pairs or on the tile's size"
        )


def _across_pairs(program: Any) -> Iterator[str]:
    """The operations that lose one of the tile's axes, or make a pair's position matter."""

    def spans_tile(variables: Any) -> bool:
        return any({*_TILE} <= {*getattr(variable.aval, "shape", ())} for variable in variables)

    for equation in program.eqns:
        name, params = equation.primitive.name, equation.params
        for inner in jax.tree.leaves(list(params.values())):
            if hasattr(inner, "eqns"):
                yield from _across_pairs(inner)
        if (
            name.startswith(_NOT_ELEMENTWISE)
            or (name == "iota" and params["shape"][params["dimension"]] in _TILE)
            or (
                spans_tile(equation.invars)
                and equation.outvars
                and not spans_tile(equation.outvars)
            )
        ):
            yield name
