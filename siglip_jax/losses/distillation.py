"""Learning a frozen teacher's match probabilities."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_pairs, run_on_devices
from siglip_jax.losses.one_pass import LocalLoss, differentiable, sum_with_gradients
from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.rows import Rows, checked_rows, checked_scalar


class Teacher(NamedTuple):
    """Another model's view of the same batch. Its embeddings may have another width."""

    image: ArrayLike  # [N, d′]
    text: ArrayLike  # [M, d′]
    scale: ArrayLike
    bias: ArrayLike


def distillation_loss(
    image: ArrayLike,
    text: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    teacher: Teacher,
    **options: Unpack[Options],
) -> Array:
    """How far each pair's match probability p is from the teacher's q, in linear memory.

        L = (1/N) Σ_ij q·log(q/p) + (1 − q)·log((1 − q)/(1 − p))

    No gradient reaches the teacher. Add a multiple of this to another loss, or use it alone.

    >>> student = jnp.eye(4), jnp.eye(4), 10.0, -5.0
    >>> float(distillation_loss(*student, Teacher(*student)))
    0.0

    Args:
        image, text, scale, bias, **options: the student's, as for `sigmoid_loss`. Ids matter
            only in that N ≠ M needs them.
        teacher: its embeddings are always normalised.
    """
    pairs = checked_pairs(image, text, scale, bias, **options)
    teacher = lax.stop_gradient(Teacher(*teacher))
    images = checked_rows("teacher.image", teacher.image, None, None).embeddings
    texts = checked_rows("teacher.text", teacher.text, None, None).embeddings
    (n, width), m = images.shape, pairs.texts.length
    if n != pairs.images.length or texts.shape != (m, width):
        raise ValueError(
            f"the teacher needs {pairs.images.length} images and {m} texts of one width, "
            f"got {list(images.shape)} and {list(texts.shape)}"
        )
    teacher_scale = checked_scalar("teacher.scale", teacher.scale, pairs.dtype)
    teacher_bias = checked_scalar("teacher.bias", teacher.bias, pairs.dtype)
    pairs = pairs.with_statistics(images, texts, shared=(teacher_scale, teacher_bias))
    return run_on_devices(differentiable, pairs, (_local_loss,))[0]


def _local_loss(pairs: Pairs) -> LocalLoss:
    teacher_scale, teacher_bias = pairs.shared

    def unit(rows: Rows) -> Array:
        theirs = rows.statistics.astype(pairs.dtype)
        return theirs * pairs.inverse_norms(theirs)[:, None]

    def pair_function(tile: Tile) -> tuple[Array, Array]:
        cosines = pairs.product("id,jd->ij", tile.images.statistics, tile.texts.statistics)
        ours, theirs = tile.logits, teacher_scale * cosines + teacher_bias
        # Both logits flip to make q the smaller probability, which fp32 holds accurately.
        sign = jnp.where(theirs > 0, -1, 1)
        ours, theirs = sign * ours, sign * theirs
        q = jax.nn.sigmoid(theirs)
        divergence = jax.nn.softplus(ours) - jax.nn.softplus(theirs) + q * (theirs - ours)
        gradient = sign * (jax.nn.sigmoid(ours) - q)
        return divergence.sum(where=tile.valid), jnp.where(tile.valid, gradient, 0)

    ready = pairs.with_statistics(unit(pairs.images), unit(pairs.texts))
    return *sum_with_gradients(ready, pair_function, pairs.image_count()), None
