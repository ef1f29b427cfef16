"""Multi-head attention.

Axes: n examples, q queries, l positions, h heads, d the width of a head, w = h·d.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from siglip_jax.models.config import Compute, TransformerConfig
from siglip_jax.models.fused_attention import fused_attention, should_fuse
from siglip_jax.models.layers import Linear, precision_for, xavier
from siglip_jax.models.parameters import Scope

# How many of each example's positions, from its first on, are attended to: [n] > 0. None for all.
Lengths = jax.Array | None


class Attention(nnx.Module):
    """The key's bias is stored but never added: it shifts all of a query's scores alike."""

    def __init__(self, weights: Scope, config: TransformerConfig, compute: Compute):
        self.query, self.key, self.value, self.out = (
            Linear(weights / name, config.width, config.width, xavier)
            for name in ("query", "key", "value", "out")
        )
        self.heads = config.heads
        self.compute = compute

    def __call__(self, x: jax.Array, lengths: Lengths = None) -> jax.Array:
        """Every position of `x` [n, l, w] attends to all, or to the first `lengths`."""
        query, key, value = map(
            self._split_heads, (self.query(x), self.key(x, add_bias=False), self.value(x))
        )
        if should_fuse(self.compute, query, masked=lengths is not None):
            mixed = fused_attention(self.compute, query, key, value, lengths)
        else:
            query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
            scaled = query * query.shape[-1] ** -0.5
            weights = _attention_weights("nhqd,nhld->nhql", scaled, key, lengths)
            mixed = _product("nhql,nhld->nhqd", weights, value).swapaxes(1, 2)
        return self.out(mixed.reshape(x.shape))

    def pool(self, probe: jax.Array, x: jax.Array, lengths: Lengths = None) -> jax.Array:
        """One query, from `probe` [n or 1, w], attends to `x` [n, l, w], giving [n, w].

        No position is projected. The key's kernel is applied to the query, q·(xK) = (qKᵀ)·x,
        and the value's is applied after the weighted mean, Σ p(xV) = (Σ px)V.
        """
        examples, _, width = x.shape
        key_kernel = self._split_heads(self.key.matrix(x.dtype))
        value_kernel = self._split_heads(self.value.matrix(x.dtype))
        query = self._split_heads(self.query(probe))
        folded = _product("nhd,whd->nhw", query * query.shape[-1] ** -0.5, key_kernel)
        folded = jnp.broadcast_to(folded, (examples, self.heads, width))
        means = _product("nhl,nlw->nhw", _attention_weights("nhw,nlw->nhl", folded, x, lengths), x)
        mixed = _product("nhw,whd->nhd", means, value_kernel).reshape(examples, width)
        return self.out(mixed + self.value.bias[...].astype(x.dtype))

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)


def _product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(axes, a, b, precision=precision_for(a))


def _attention_weights(axes: str, query: jax.Array, key: jax.Array, lengths: Lengths) -> jax.Array:
    scores = jnp.einsum(
        axes, query, key, precision=precision_for(query), preferred_element_type=jnp.float32
    )
    if lengths is not None:
        seen = jnp.arange(scores.shape[-1]) < jnp.expand_dims(lengths, range(1, scores.ndim))
        scores = jnp.where(seen, scores, jnp.finfo(scores.dtype).min)
    return jax.nn.softmax(scores).astype(query.dtype)
