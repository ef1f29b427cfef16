"""The small layers, with big_vision's initialisers. Each computes in its input's dtype."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.nn.initializers import Initializer

from siglip_jax.models.config import TransformerConfig
from siglip_jax.models.parameters import Scope, under

# One PRNG key per example, or None for no randomness.
Keys = jax.Array | None
LECUN = initializers.lecun_normal()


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


def xavier(key: jax.Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> jax.Array:
    """Of a matrix, or of each in a stack."""
    return initializers.xavier_uniform(batch_axis=tuple(range(len(shape) - 2)))(key, shape, dtype)


def table(weights: Scope, name: str, rows: int, width: int) -> nnx.Param:
    """The embeddings of tokens or positions."""
    return weights.param(name, (rows, width), initializers.normal(width**-0.5))


class Linear(nnx.Module):
    def __init__(
        self,
        weights: Scope,
        inputs: int,
        outputs: int,
        kernel: Initializer = LECUN,
        bias: Initializer = initializers.zeros,
    ):
        self.kernel = weights.param("kernel", (inputs, outputs), kernel)
        self.bias = weights.param("bias", (outputs,), bias)
        adapter = sorted(under("kernel", weights.given).items())
        self.adapter = nnx.List(nnx.Param(factor) for _, factor in adapter)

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


def image_head(weights: Scope, inputs: int, outputs: int) -> Linear:
    """Orthogonal, so that a head as wide as a pretrained tower keeps all its similarities."""
    return Linear(weights / "head", inputs, outputs, initializers.orthogonal())


class LayerNorm(nnx.Module):
    def __init__(self, weights: Scope, config: TransformerConfig):
        self.epsilon = config.style.epsilon
        self.scale = weights.param("scale", (config.width,), initializers.ones)
        self.bias = weights.param("bias", (config.width,), initializers.zeros)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        y = centred * jax.lax.rsqrt(variance + self.epsilon) * self.scale[...] + self.bias[...]
        return y.astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, weights: Scope, config: TransformerConfig):
        self.exact_gelu, nearly_zero = config.style.exact_gelu, initializers.normal(1e-6)
        self.up = Linear(weights / "up", config.width, config.mlp_dim, xavier, nearly_zero)
        self.down = Linear(weights / "down", config.mlp_dim, config.width, xavier, nearly_zero)

    def __call__(self, x: jax.Array, rate: float = 0.0, keys: Keys = None) -> jax.Array:
        hidden = jax.nn.gelu(self.up(x), approximate=not self.exact_gelu)
        return self.down(dropout(hidden, rate, keys))
