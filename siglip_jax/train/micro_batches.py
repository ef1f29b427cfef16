"""Running a tower on a batch that is too large for it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.models.layers import Keys
from siglip_jax.sharding import row_sharding
from siglip_jax.train.plan import Plan


def in_pieces(
    plan: Plan, encode: Callable[[Array, Keys], Array], inputs: Array, keys: Keys
) -> Array:
    """`encode(inputs, keys)`, one micro-batch at a time.

    The forward pass keeps only embeddings, so the loss sees the whole batch; the backward pass
    then runs each piece again. The gradient is exact, and activations exist for one piece only.
    """
    rows, devices, pieces = row_sharding(plan.mesh), plan.mesh.size, plan.pieces(len(inputs))
    if pieces == 1:
        return lax.with_sharding_constraint(encode(inputs, keys), rows)

    @jax.checkpoint
    def encode_piece(index: Array) -> Array:
        def piece(array: Array) -> Array:  # Each device contributes rows that it already holds.
            split = array.reshape(devices, pieces, -1, *array.shape[1:])
            return lax.collapse(lax.dynamic_index_in_dim(split, index, 1, keepdims=False), 0, 2)

        own = lax.with_sharding_constraint(piece(inputs), rows)
        return lax.with_sharding_constraint(encode(own, jax.tree.map(piece, keys)), rows)

    stacked = lax.map(encode_piece, jnp.arange(pieces))  # [pieces, micro-batch, d]
    by_device = stacked.reshape(pieces, devices, -1, stacked.shape[-1]).swapaxes(0, 1)
    return lax.collapse(by_device, 0, 3)
