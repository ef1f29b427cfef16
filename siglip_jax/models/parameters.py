"""How a layer declares its weights: once, in its constructor, with a shape and an initialiser."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer

# Flat and float32. Layers are stacked on a leading axis under "image/layers/" and "text/layers/".
# Exactly the matrices that take weight decay end in "/kernel", and each is [in, out].
Weights = dict[str, jax.Array]


def under(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The weights whose names start with `prefix`, by the rest of their names."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in weights.items() if name.startswith(start)}


@dataclasses.dataclass(frozen=True)
class Scope:
    """A layer's part of the weights; `scope / "name"` is that of a layer inside it.

    It hands out the `given` arrays. If there are none it hands out shapes, and records what was
    `declared`. Fresh weights take their random keys in that order, so a seed depends on it.
    """

    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    declared: dict[str, tuple[tuple[int, ...], Initializer]] | None = None
    prefix: str = ""
    stack: tuple[int, ...] = ()  # leading axes, where layers are stacked

    def __truediv__(self, name: str) -> Self:
        given = under(name, self.given)
        return dataclasses.replace(self, given=given, prefix=f"{self.prefix}{name}/")

    def array(self, name: str, shape: tuple[int, ...], initializer: Initializer) -> Any:
        if self.declared is None:
            return self.given[name]
        self.declared[self.prefix + name] = self.stack + shape, initializer
        return jax.ShapeDtypeStruct(self.stack + shape, jnp.float32)

    def param(self, name: str, shape: tuple[int, ...], initializer: Initializer) -> nnx.Param:
        return nnx.Param(self.array(name, shape, initializer))

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        declared = (self.declared or {}).items()
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, (shape, _) in declared}

    def draw(self, key: jax.Array) -> Weights:
        declared = (self.declared or {}).items()
        keys = jax.random.split(key, len(declared))
        return {
            name: initializer(keys[index], shape, jnp.float32)
            for index, (name, (shape, initializer)) in enumerate(declared)
        }
