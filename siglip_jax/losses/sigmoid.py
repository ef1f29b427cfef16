"""SigLIP's loss: every image-text pair is a binary decision of its own."""

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.losses.pairwise import tiled_loss


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    excess = jnp.maximum(x, 0)  # `jax.nn.softplus` has a select that a CPU does not fuse
    return excess + jnp.log1p(jnp.exp(x - 2 * excess))


# Through `maximum`, the second derivative at zero would be wrong.
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


@tiled_loss
def sigmoid_loss(logits: Array, match: Array, valid: Array | bool) -> Array:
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
        focal_gamma: weigh each pair by its probability of the wrong answer, to this power.
        negatives, keep: of each image's negatives, use only the `keep` "hardest" (highest logit)
            or "easiest", or `keep` chosen at "random" with the PRNG `key`. Ties are all kept.
        backend: "xla", or "hopper": a fused kernel for bf16 embeddings on an H100 or H200.
        axis_name: inside a `shard_map`, the axis or axes over which the rows are sharded. With
            `mesh`, which of its axes to use.
        mesh: for global arrays, the mesh over which to spread the rows.
        local: inside a `shard_map`, score this device's rows alone.
        image_ids, text_ids: integers [N] and [M], or [N, K] and [M, K]. A pair matches where its
            ids agree in some column. See `wide_ids` for 64-bit ids.
        mask: [N], false for padding pairs; or `image_mask` [N] and `text_mask` [M].
        bias_offsets: [M], a further bias for each text, such as one for its class.
        normalize: scale the embeddings to unit length first (the default).
        precision: of the matrix products. By default fp32 inputs get full precision.
        tile_size: the most rows and columns held at once; by default it suits the chip.
        chip: the `hardware.Chip` to lay the work out for; by default the one at hand.

    Returns:
        The global loss, an fp32 scalar; or `(loss, GradientSums)`.
    """
    # Selecting by sign, not correcting the diagonal afterwards: that cancels badly at large t.
    # Padding's −∞ gives zero by itself, which spares a CPU the select on `valid`.
    return _softplus(jnp.where(match, -logits, logits))
