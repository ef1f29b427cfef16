"""The same losses on whole logit matrices, with every derivative left to JAX.

They take the keywords of `Options`. Use them for higher derivatives; memory grows with N·M.
"""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_pairs, run_on_devices
from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.rows import Rows
from siglip_jax.losses.softmax import Direction, checked_settings, focal


def dense_sigmoid_loss(
    image: ArrayLike, text: ArrayLike, scale: ArrayLike, bias: ArrayLike, **options: Unpack[Options]
) -> Array:
    """`sigmoid_loss` in plain JAX, with every negative and no focal weights.

    >>> curvature = jax.hessian(dense_sigmoid_loss, argnums=3)
    >>> float(curvature(jnp.eye(4), jnp.eye(4), 0.0, 0.0))
    1.0
    """
    return run_on_devices(_sigmoid, checked_pairs(image, text, scale, bias, **options))


def dense_softmax_loss(
    image: ArrayLike,
    text: ArrayLike,
    scale: ArrayLike,
    *,
    focal_gamma: float = 0.0,
    direction: Direction = "both",
    **options: Unpack[Options],
) -> Array:
    """`softmax_loss` in plain JAX."""
    settings = checked_settings(focal_gamma, direction)
    return run_on_devices(_softmax, checked_pairs(image, text, scale, 0.0, **options), settings)


def _against_all(pairs: Pairs, queries: Rows, candidates: Rows) -> Tile:
    """This device's queries against every device's candidates."""
    candidates = pairs.completed(candidates)
    if pairs.ring.axes:
        candidates = lax.all_gather(candidates, pairs.ring.axes, tiled=True)
    return pairs.tiles(pairs.completed(queries))(candidates)


def _sigmoid(pairs: Pairs) -> Array:
    tile = _against_all(pairs, pairs.images, pairs.texts)
    losses = jax.nn.softplus(jnp.where(tile.match, -tile.logits, tile.logits))
    return pairs.ring.sum(losses.sum(where=tile.valid)) / pairs.image_count()


def _softmax(pairs: Pairs, gamma: float, weights: tuple[float, float]) -> Array:
    def one_way(queries: Rows, candidates: Rows) -> Array:
        tile = _against_all(pairs, queries, candidates)
        log_p = jax.nn.log_softmax(jnp.where(tile.valid, tile.logits, jnp.finfo(pairs.dtype).min))
        matches = tile.match.sum(1)
        losses = focal(jnp.where(tile.match, log_p, 0), gamma).sum(1) / jnp.maximum(matches, 1)
        total, rows = pairs.ring.sum((losses.sum(), (matches > 0).sum()))
        return total / jnp.maximum(rows, 1)

    sides = pairs.images, pairs.texts
    return weights[0] * one_way(*sides) + weights[1] * one_way(*sides[::-1])
