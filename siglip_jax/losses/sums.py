"""What a pass over the pairs accumulates, and how two partial results combine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Sums(NamedTuple):
    """Pytrees summed over all pairs, over each image's pairs, and over each text's pairs."""

    total: Any = None
    per_image: Any = None
    per_text: Any = None


class ExpSum(NamedTuple):
    """Σ exp(x), held as `mass`·exp(`peak`) so that it cannot overflow. Zeros mean empty."""

    peak: Array
    mass: Array

    @classmethod
    def of(cls, values: Array, valid: Array | bool, axis: int) -> "ExpSum":
        values = jnp.where(valid, values, -jnp.inf)
        peak = lax.stop_gradient(values.max(axis))
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        return cls(peak, jnp.exp(values - jnp.expand_dims(peak, axis)).sum(axis))

    def plus(self, other: "ExpSum") -> "ExpSum":
        mine = jnp.where(self.mass == 0, other.peak, self.peak)
        theirs = jnp.where(other.mass == 0, mine, other.peak)
        peak = jnp.maximum(mine, theirs)
        return ExpSum(peak, self.mass * jnp.exp(mine - peak) + other.mass * jnp.exp(theirs - peak))


class Largest(NamedTuple):
    """The k largest values of each row, in falling order. Zeros mean empty."""

    values: Array
    filled: Array

    @classmethod
    def of(cls, values: Array, valid: Array | bool, k: int) -> "Largest":
        values = jnp.where(valid, values, -jnp.inf)
        padding = (0, 0), (0, max(0, k - values.shape[1]))
        top, _ = lax.top_k(jnp.pad(values, padding, constant_values=-jnp.inf), k)
        return cls(top, top > -jnp.inf)

    def sorted(self) -> Array:
        return jnp.where(self.filled, self.values, -jnp.inf)

    def plus(self, other: "Largest") -> "Largest":
        return Largest.of(jnp.hstack([self.sorted(), other.sorted()]), True, self.values.shape[1])


def add(left: Any, right: Any) -> Any:
    return jax.tree.map(
        lambda a, b: a.plus(b) if isinstance(a, ExpSum | Largest) else a + b,
        left,
        right,
        is_leaf=lambda node: isinstance(node, ExpSum | Largest),
    )


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as differing over `axes`, as `shard_map` demands of a loop's carry."""

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which some leaf differs: none if `check_vma` is off."""
    return frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))
