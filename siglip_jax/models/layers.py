"""The small layers. Each is made from its own weights, and computes in its input's dtype."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from siglip_jax.models.parameters import Weights

# One PRNG key per example, or None for no randomness.
Keys = jax.Array | None


def under(prefix: str, weights: Weights) -> Weights:
    """The weights whose names start with `prefix`, by the rest of their names."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in weights.items() if name.startswith(start)}


def precision_for(x: jax.Array) -> jax.lax.Precision | None:
    """Unless told otherwise, TPUs and GPUs round the factors of a float32 product."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def fold_in(keys: Keys, site: int | jax.Array) -> Keys:
    """Each example's key for one place in the model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    if keys is None or rate == 0:
        return x
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(keys)
    return jnp.where(kept, x / (1 - rate), 0)


def _times(rows: jax.Array, matrix: nnx.Param) -> jax.Array:
    return jnp.dot(rows, matrix[...].astype(rows.dtype), precision=precision_for(rows))


class Linear(nnx.Module):
    def __init__(self, weights: Weights):
        self.kernel = nnx.Param(weights["kernel"])
        self.bias = nnx.Param(weights["bias"])
        self.adapter = nnx.List(nnx.Param(a) for _, a in sorted(under("kernel", weights).items()))

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        """The kernel, with its adapter if it has one."""
        if not self.adapter:
            return self.kernel[...].astype(dtype)
        return (self.kernel[...] + _times(self.adapter[0][...], self.adapter[1])).astype(dtype)

    def __call__(self, x: jax.Array, *, add_bias: bool = True) -> jax.Array:
        # As one 2-D product, whose gradients need no transposed copies of the activations.
        rows = x.reshape(-1, x.shape[-1])
        y = _times(rows, self.kernel)
        if self.adapter:  # Kept apart from the kernel, so that the kernel needs no gradient.
            y += functools.reduce(_times, self.adapter, rows)
        if add_bias:
            y += self.bias[...].astype(x.dtype)
        return y.reshape(*x.shape[:-1], y.shape[-1])


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, epsilon: float):
        self.epsilon = epsilon
        self.scale = nnx.Param(weights["scale"])
        self.bias = nnx.Param(weights["bias"])

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        y = centred * jax.lax.rsqrt(variance + self.epsilon) * self.scale[...] + self.bias[...]
        return y.astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, exact_gelu: bool = False):
        self.exact_gelu = exact_gelu
        self.up = Linear(under("up", weights))
        self.down = Linear(under("down", weights))

    def __call__(self, x: jax.Array, rate: float = 0.0, keys: Keys = None) -> jax.Array:
        return self.down(
            dropout(jax.nn.gelu(self.up(x), approximate=not self.exact_gelu), rate, keys)
        )
