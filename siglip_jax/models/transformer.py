"""The stack of layers that all transformer towers share."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from siglip_jax.models.attention import Attention, Lengths
from siglip_jax.models.config import Compute, TransformerConfig
from siglip_jax.models.fsdp import gathered
from siglip_jax.models.layers import Keys, LayerNorm, Mlp, dropout, fold_in
from siglip_jax.models.parameters import Scope


def padding_last(x: jax.Array, is_padding: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` [n, l, w] reordered, where each position came from [n, l, 1], and the `Lengths`.

    cuDNN masks only a sequence's end, so any padding goes there. Attention ignores order.
    """
    order = jnp.argsort(is_padding, axis=1, stable=True)[..., None]
    x = jnp.take_along_axis(x, order, axis=1)
    return x, order, jnp.maximum((~is_padding).sum(1, dtype=jnp.int32), 1)


class Block(nnx.Module):
    def __init__(self, weights: Scope, config: TransformerConfig, compute: Compute):
        self.attention_norm = LayerNorm(weights / "attention_norm", config)
        self.attention = Attention(weights / "attention", config, compute)
        self.mlp_norm = LayerNorm(weights / "mlp_norm", config)
        self.mlp = Mlp(weights / "mlp", config)
        gains = {name: gain for name, gain in weights.given.items() if name.endswith("_gain")}
        self.gains = nnx.Dict({name: nnx.Param(gain) for name, gain in gains.items()})
        self.norm_after = config.style.norm_after
        self.rate = compute.dropout
        self.compute = compute

    def __call__(self, x: jax.Array, keys: Keys, lengths: Lengths) -> jax.Array:
        block = gathered(self, self.compute)
        if not self.norm_after:
            return block._add_branches(x, block.attention(block.attention_norm(x), lengths), keys)
        x = block.attention_norm(
            x + dropout(block.attention(x, lengths), self.rate, fold_in(keys, 0))
        )
        return block.mlp_norm(x + dropout(block.mlp(x), self.rate, fold_in(keys, 2)))

    def last_position(self, x: jax.Array, keys: Keys) -> jax.Array:
        """`self(x)[:, -1]` of an unmasked pre-norm layer, without the other positions' work."""
        block = gathered(self, self.compute)
        normed = block.attention_norm(x)
        return block._add_branches(x[:, -1], block.attention.pool(normed[:, -1], normed), keys)

    def _add_branches(self, x: jax.Array, attended: jax.Array, keys: Keys) -> jax.Array:
        x += dropout(self._gained("attention_gain", attended), self.rate, fold_in(keys, 0))
        mixed = self.mlp(self.mlp_norm(x), self.rate, fold_in(keys, 1))
        return x + dropout(self._gained("mlp_gain", mixed), self.rate, fold_in(keys, 2))

    def _gained(self, name: str, branch: jax.Array) -> jax.Array:
        return branch * self.gains[name][...].astype(branch.dtype) if name in self.gains else branch


# Under `jit`, so that unrolled layers are traced once between them.
_run_block = jax.jit(Block.__call__)
_RUN_BLOCK: dict[str, Callable[[Block, jax.Array, Keys, Lengths], jax.Array]] = {
    "none": _run_block,
    "dots": jax.checkpoint(
        _run_block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
    "full": jax.checkpoint(_run_block),
}


class Layers(nnx.Module):
    """One `Block` of stacked weights to scan over or, if unrolled, a `Block` for each layer."""

    def __init__(self, weights: Scope, config: TransformerConfig, compute: Compute):
        self.depth = config.depth
        self.compute = compute
        if compute.unroll:
            # `unstack`'s gradient is one concatenation, where slices' would each be padded and
            # summed. NumPy arrays are iterated instead, which copies nothing.
            given = weights.given
            stacks = (jnp.unstack(w) if isinstance(w, jax.Array) else w for w in given.values())
            layers = (dict(zip(given, layer, strict=True)) for layer in zip(*stacks, strict=True))
            self.blocks = nnx.List(Block(Scope(layer), config, compute) for layer in layers)
        else:
            self.stacked = Block(dataclasses.replace(weights, stack=(self.depth,)), config, compute)

    def __call__(self, x: jax.Array, keys: Keys, lengths: Lengths = None) -> jax.Array:
        return self._first(self.depth, x, keys, lengths)

    def last_position(self, x: jax.Array, keys: Keys) -> jax.Array:
        """`self(x)[:, -1]`, which needs little of the last layer."""
        last = self.depth - 1
        block = self.blocks[last] if self.compute.unroll else self._slice(last)
        return block.last_position(self._first(last, x, keys), fold_in(keys, last))

    def _first(self, count: int, x: jax.Array, keys: Keys, lengths: Lengths = None) -> jax.Array:
        run = _RUN_BLOCK[self.compute.remat]
        if self.compute.unroll:
            for index in range(count):
                x = run(self.blocks[index], x, fold_in(keys, index), lengths)
            return x

        def step(x: jax.Array, layer: tuple[Block, jax.Array]) -> tuple[jax.Array, None]:
            block, index = layer
            return run(block, x, fold_in(keys, index), lengths), None

        return jax.lax.scan(step, x, (self._slice(slice(count)), jnp.arange(count)))[0]

    def _slice(self, layers: int | slice) -> Block:
        return jax.tree.map(lambda stacked: stacked[layers], self.stacked)
