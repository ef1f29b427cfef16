"""SigLIP's loss: every image-text pair is a binary decision of its own."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, call_on_pairs
from siglip_jax.losses.one_pass import Gradients, differentiable, sum_with_gradients
from siglip_jax.losses.pairs import Pairs, Tile


class GradientSums(NamedTuple):
    """∂L/∂logit summed over the matching pairs (≤ 0) and over the rest (≥ 0). They add to ∂L/∂b."""

    positive: Array
    negative: Array


def sigmoid_loss(
    image: ArrayLike,
    text: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    *,
    return_gradient_sums: bool = False,
    **options: Unpack[Options],
) -> Any:
    """The sigmoid loss of Zhai et al., 2023 (arXiv:2303.15343), in linear memory.

        L = (1/N) Σ_ij softplus(−z_ij·(t·x_i·y_j + b))

    z is +1 for a matching pair and −1 otherwise, and N counts the valid images on all devices.

    >>> round(float(sigmoid_loss(jnp.eye(4), jnp.eye(4), scale=10.0, bias=-10.0)), 4)
    0.6933

    Args:
        image: [N, d] embeddings in fp32, bf16 or fp16.
        text: [M, d] embeddings. Without ids, text i matches image i.
        scale: t itself, not its logarithm.
        bias: b.
        return_gradient_sums: also return `GradientSums`, which the same pass yields.
        axis_name: inside a `shard_map`, the axis or axes over which the rows are sharded. With
            `mesh`, which of its axes to use.
        mesh: for global arrays, the mesh over which to spread the rows.
        local: inside a `shard_map`, score this device's rows alone.
        image_ids, text_ids: integers [N] and [M], or [N, K] and [M, K]. A pair matches where its
            ids agree in some column. See `wide_ids` for 64-bit ids.
        mask: [N], false for padding pairs; or `image_mask` [N] and `text_mask` [M].
        normalize: scale the embeddings to unit length first (the default).
        precision: of the matrix products. By default fp32 inputs get full precision.
        tile_size: the most rows and columns held at once; by default it suits the platform.

    Returns:
        The global loss, an fp32 scalar; or `(loss, GradientSums)`.
    """
    loss, sums = call_on_pairs(_mean_loss, image, text, scale, bias, **options)
    return (loss, sums) if return_gradient_sums else loss


def losses_and_errors(tile: Tile) -> tuple[Array, Array]:
    """Per pair, softplus(−z·l) and σ(−z·l), the probability given to the wrong answer."""
    # Selecting by sign, not correcting the diagonal afterwards: that cancels badly at large t.
    wrong = jnp.where(tile.valid, jnp.where(tile.match, -tile.logits, tile.logits), -jnp.inf)
    excess = jnp.maximum(wrong, 0)  # `jax.nn.softplus` has a select that a CPU does not fuse
    return excess + jnp.log1p(jnp.exp(wrong - 2 * excess)), jax.nn.sigmoid(wrong)


def _pair_function(tile: Tile) -> tuple[tuple[Array, GradientSums], Array]:
    losses, errors = losses_and_errors(tile)
    positive, negative = jnp.where(tile.match, -errors, 0), jnp.where(tile.match, 0, errors)
    return (losses.sum(), GradientSums(positive.sum(), negative.sum())), positive + negative


def _summed_loss(pairs: Pairs) -> tuple[Array, GradientSums, Gradients]:
    (loss, sums), gradients = sum_with_gradients(pairs, _pair_function)
    return loss, sums, gradients


def _mean_loss(pairs: Pairs) -> tuple[Array, GradientSums]:
    images = jnp.maximum(pairs.ring.sum(pairs.images.valid_count()), 1)
    return jax.tree.map(lambda total: total / images, differentiable(_summed_loss, pairs))
