"""CLIP's loss (InfoNCE) and its focal form: images choose among texts, and texts among images."""

import functools
from typing import Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_gamma, checked_pairs, run_on_devices
from siglip_jax.losses.one_pass import LocalLoss, differentiable, sum_with_gradients
from siglip_jax.losses.pairs import Backend, Pairs, Tile
from siglip_jax.losses.sums import ExpSum, Sums

Direction = Literal["both", "image_to_text", "text_to_image"]
_WEIGHTS = {"both": (0.5, 0.5), "image_to_text": (1.0, 0.0), "text_to_image": (0.0, 1.0)}


def softmax_loss(
    image: ArrayLike,
    text: ArrayLike,
    scale: ArrayLike,
    *,
    focal_gamma: float = 0.0,
    direction: Direction = "both",
    backend: Backend = "xla",
    **options: Unpack[Options],
) -> Array:
    """The contrastive loss of Radford et al., 2021 (arXiv:2103.00020), in linear memory.

        L = ½ (mean over images + mean over texts) of −(1 − p)^γ·log p

    p is the softmax probability, over the logits t·x_i·y_j, of the match. A row with several
    matches averages over them; a row with none is left out of the mean.

    >>> round(float(softmax_loss(jnp.eye(4), jnp.eye(4), scale=1.0)), 4)
    0.7437

    Args:
        image: [N, d] embeddings.
        text: [M, d] embeddings.
        scale: t = 1/τ.
        focal_gamma: γ, a Python number. 0 gives plain cross-entropy.
        direction: keep both means, or only one.
        backend: as for `sigmoid_loss`. It computes the gradients; the value is always XLA's.
        **options: as for `sigmoid_loss`.

    Returns:
        The global loss, an fp32 scalar.
    """
    settings = checked_settings(focal_gamma, direction)
    pairs = checked_pairs(image, text, scale, 0.0, backend, **options)
    return run_on_devices(differentiable, pairs, (_local_loss, *settings))[0]


def checked_settings(gamma: float, direction: Direction) -> tuple[float, tuple[float, float]]:
    """γ, and the weights of the images' and the texts' means in the loss."""
    if direction not in _WEIGHTS:
        raise ValueError(f"direction must be one of {', '.join(_WEIGHTS)}, got {direction!r}")
    return checked_gamma(gamma), _WEIGHTS[direction]


def focal(log_p: Array, gamma: float) -> Array:
    """−(1 − p)^γ·log p."""
    if gamma == 0:
        return -log_p
    certain = log_p >= 0  # At p = 1 the power has no finite gradient for γ < 1; the product's is 0.
    miss = -jnp.expm1(jnp.where(certain, -1, log_p))
    return jnp.where(certain, 0, -(miss**gamma) * log_p)


class _Query(NamedTuple):
    """An image choosing among all texts, or a text among all images."""

    partition: ExpSum
    weight: Array  # of each of its matches in the loss
    derivative: Array  # Σ over its matches of weight·∂focal/∂log p

    def log_p(self, logits: Array) -> Array:
        mass = jnp.where(self.partition.mass == 0, 1, self.partition.mass)
        return (logits - self.partition.peak) - jnp.log(mass)


def _queries(tile: Tile) -> list[tuple[_Query, int]]:
    """The images' and the texts' statistics, shaped to meet the tile, with the axis they span."""
    return [
        (jax.tree.map(functools.partial(jnp.expand_dims, axis=axis), rows.statistics), axis)
        for rows, axis in ((tile.images, 1), (tile.texts, 0))
    ]


def _weighted_focal(
    query: _Query, logits: Array, match: Array, gamma: float
) -> tuple[Array, Array]:
    """Each match's part of the loss, and its derivative with respect to log p."""
    log_p = jnp.where(match, query.log_p(logits), 0)
    value, derivative = jax.jvp(lambda x: focal(x, gamma), (log_p,), (jnp.ones_like(log_p),))
    weight = jnp.where(match, query.weight, 0)
    return weight * value, weight * derivative


def _row_statistics(tile: Tile) -> Sums:
    def along(axis: int) -> tuple[ExpSum, Array, Array]:
        matched_logits = jnp.where(tile.match, tile.logits, 0).sum(axis)
        return ExpSum.of(tile.logits, tile.valid, axis), tile.match.sum(axis), matched_logits

    return Sums(per_image=along(1), per_text=along(0))


def _match_terms(tile: Tile, gamma: float) -> Sums:
    def along(query: _Query, axis: int) -> tuple[Array, Array]:
        values, derivatives = _weighted_focal(query, tile.logits, tile.match, gamma)
        return values.sum(axis), derivatives.sum(axis)

    return Sums(None, *(along(query, axis) for query, axis in _queries(tile)))


def _pair_function(tile: Tile, gamma: float) -> tuple[None, Array]:
    gradient = jnp.zeros_like(tile.logits)
    for query, _ in _queries(tile):
        p = jnp.exp(jnp.where(tile.valid, query.log_p(tile.logits), -jnp.inf))
        gradient += _weighted_focal(query, tile.logits, tile.match, gamma)[1] - p * query.derivative
    return None, gradient


def _local_loss(pairs: Pairs, gamma: float, weights: tuple[float, float]) -> LocalLoss:
    queries, terms = [], []
    for side_weight, statistics in zip(weights, pairs.sum(_row_statistics)[1:], strict=True):
        partition, matches, matched_logits = statistics
        matched, matches = matches > 0, jnp.maximum(matches, 1).astype(pairs.dtype)
        weight = side_weight / matches / jnp.maximum(pairs.ring.sum(matched.sum()), 1)
        query = _Query(partition, weight, jnp.zeros_like(weight))
        values, derivatives = _weighted_focal(query, matched_logits / matches, matched, gamma)
        queries.append(query)
        terms.append((matches * values, matches * derivatives))
    if gamma != 0 and pairs.images.ids is not None:
        # The mean logit stands for a row's matches only if there is one, or the loss is linear.
        terms = list(pairs.with_statistics(*queries).sum(lambda t: _match_terms(t, gamma))[1:])
    loss = terms[0][0].sum() + terms[1][0].sum()
    if pairs.value_only:
        return loss, None, None
    queries = [q._replace(derivative=d) for q, (_, d) in zip(queries, terms, strict=True)]
    pairs = pairs.with_statistics(*queries)
    return loss, sum_with_gradients(pairs, lambda tile: _pair_function(tile, gamma))[1], None
