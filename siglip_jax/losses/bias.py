"""Where to start the sigmoid loss's bias, so that matches' and non-matches' gradients cancel."""

import dataclasses
import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_pairs, run_on_devices
from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.sums import Sums

_TOLERANCE = 2e-6
_MAX_PASSES = 60  # enough for bisection alone; Newton's steps usually need four or five


def prior_bias(batch_size: int, *, texts: int | None = None, matches: float | None = None) -> float:
    """The log-odds that a pair matches: b = ln(P / (N·M − P)), or −ln(N − 1) for the diagonal.

    It balances the gradient sums where all similarities are zero.

    >>> round(prior_bias(32768), 3)
    -10.397
    >>> round(prior_bias(1000, matches=1000 * 100), 3)  # ten classes as captions: −ln 9
    -2.197

    Args:
        batch_size: N, the images on *all* devices.
        texts: M; by default N.
        matches: P, the matching pairs; by default one per image.
    """
    batch_size = int(batch_size)  # An int32 would overflow below.
    texts = batch_size if texts is None else int(texts)
    matches = batch_size if matches is None else float(matches)
    if batch_size < 1 or not 0 < matches < batch_size * texts:
        raise ValueError(
            "a prior needs both matching and non-matching pairs, but a batch of "
            f"{batch_size} × {texts} has {matches} matching"
        )
    return math.log(matches / (batch_size * texts - matches))


def calibrate_bias(
    image: ArrayLike, text: ArrayLike, scale: ArrayLike, **options: Unpack[Options]
) -> Array:
    """The bias at which the sigmoid loss of this batch has ∂L/∂b = 0.

    ∂L/∂b rises strictly with b, so there is one root. Each step towards it costs one matrix
    product, in linear memory. No gradient flows through the result.

    >>> round(float(calibrate_bias(jnp.eye(8)[:4], jnp.eye(8)[4:], scale=10.0)), 4)  # −ln 3
    -1.0986

    Args:
        image: [N, d] embeddings.
        text: [M, d] embeddings.
        scale: t.
        **options: as for `sigmoid_loss`.

    Raises:
        ValueError: if every pair matches, or none does. Under `jit`, where ids and masks are not
            known while tracing, the result is NaN instead.
    """
    bias, solvable = run_on_devices(_calibrated, checked_pairs(image, text, scale, 0.0, **options))
    if not isinstance(solvable, jax.core.Tracer) and not solvable:
        raise ValueError("calibrating needs both matching and non-matching pairs in the batch")
    return bias


class _Search(NamedTuple):
    bias: Array
    low: Array
    high: Array
    done: Array
    passes: Any = 0


def _by_label(tile: Tile, values: Array) -> Array:
    """[Σ over the matches, Σ over the other valid pairs]."""
    return jnp.stack([values.sum(where=label) for label in (tile.match, tile.valid & ~tile.match)])


def _error_sums(tile: Tile) -> Sums:
    """By label, the probabilities given to the wrong answer, and their derivatives."""
    errors = jax.nn.sigmoid(jnp.where(tile.match, -tile.logits, tile.logits))
    return Sums((_by_label(tile, errors), _by_label(tile, errors * (1 - errors))))


def _calibrated(pairs: Pairs) -> tuple[Array, Array]:
    if pairs.ring.size * pairs.images.length * pairs.texts.length == 1:
        raise ValueError("calibrating needs both matching and non-matching pairs, not a batch of 1")
    pairs = lax.stop_gradient(pairs)

    def length_bound(rows: Rows) -> Array | float:
        embeddings = rows.zero_padded()
        longest = pairs.row_products(embeddings, embeddings).max()
        return 1.0 if pairs.normalize else jnp.sqrt(pairs.ring.sum(longest))

    def step(search: _Search) -> _Search:
        bias = search.bias
        sums = dataclasses.replace(pairs, bias=bias).sum(_error_sums)
        errors, derivatives = pairs.ring.sum(sums.total)
        # Newton's method on the *logarithm* of the sums' ratio, which is nearly linear in b.
        excess = jnp.where(errors[0] == errors[1], 0, jnp.log(errors[1] / errors[0]))
        low = jnp.where(excess < 0, bias, search.low)
        high = jnp.where(excess > 0, bias, search.high)
        newton = bias - excess / (derivatives / errors).sum()
        updated = jnp.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
        updated = jnp.where(jnp.abs(excess) > _TOLERANCE, updated, bias + 0 * excess)  # keeps a NaN
        done = ~(jnp.abs(updated - bias) > _TOLERANCE * jnp.maximum(1, jnp.abs(bias)))
        return _Search(updated, low, high, done, search.passes + 1)

    counts = pairs.sum(lambda tile: Sums(_by_label(tile, jnp.ones_like(tile.logits)))).total
    matches, others = pairs.ring.sum(counts)
    solvable = (matches > 0) & (others > 0)
    prior = jnp.log(matches / others)
    # No similarity is further from zero than `radius`, so the root is no further from the prior.
    scale = pairs.ring.sum(jnp.abs(pairs.scale)) / pairs.ring.size
    radius = scale * length_bound(pairs.images) * length_bound(pairs.texts) + 1
    if pairs.texts.offsets is not None:
        radius += pairs.ring.sum(jnp.nanmax(jnp.abs(pairs.texts.offsets)))
    start = _Search(prior, prior - radius, prior + radius, ~solvable)
    found = lax.while_loop(lambda s: ~s.done & (s.passes < _MAX_PASSES), step, start)
    return jnp.where(solvable, found.bias, jnp.nan), solvable
