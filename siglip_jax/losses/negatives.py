"""Keeping only some of each image's negatives. A first turn of the ring finds the thresholds."""

import functools
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.sums import Largest, Sums

Negatives = Literal["all", "hardest", "easiest", "random"]


class _Choice(NamedTuple):
    """Per row."""

    noise: Array | None  # uint32, for a random choice
    threshold: Array | None = None  # of an image: the least rank that is kept


def check_negatives(negatives: Negatives, keep: int | None, has_key: bool) -> None:
    if negatives not in get_args(Negatives):
        raise ValueError(f"negatives must be one of {get_args(Negatives)}, got {negatives!r}")
    if (negatives == "all") != (keep is None) or (keep is not None and keep < 1):
        raise ValueError("give negatives= together with keep=, the number to keep for each image")
    if negatives == "random" and not has_key:
        raise ValueError("negatives='random' needs key=")


def with_thresholds(pairs: Pairs, negatives: Negatives, keep: int) -> Pairs:
    """`pairs`, ready for `thinned`. For a random choice, `pairs.shared` holds two uint32 seeds."""
    noises = [
        _scramble(pairs.shared[side] + pairs.global_index(rows).astype(jnp.uint32))
        if negatives == "random"
        else None
        for side, rows in enumerate((pairs.images, pairs.texts))
    ]
    noisy = pairs.with_statistics(*map(_Choice, noises))
    count = min(keep, pairs.ring.size * pairs.texts.length) + 1
    largest = functools.partial(_largest_ranks, negatives=negatives, count=count)
    ranks = lax.stop_gradient(noisy).sum(largest).per_image.sorted()
    # Halfway to the first one dropped, so that rounding in the next turn cannot move the cut.
    threshold = ranks[:, -2] / 2 + ranks[:, -1] / 2
    return pairs.with_statistics(_Choice(noises[0], threshold), _Choice(noises[1]))


def thinned(tile: Tile, negatives: Negatives) -> Tile:
    """`tile`, with the negatives that are not kept marked invalid."""
    kept = _rank(tile, negatives) >= tile.images.statistics.threshold[:, None]
    return tile._replace(valid=tile.valid & (tile.match | kept | jnp.isnan(tile.logits)))


def _largest_ranks(tile: Tile, negatives: Negatives, count: int) -> Sums:
    return Sums(per_image=Largest.of(_rank(tile, negatives), tile.valid & ~tile.match, count))


def _rank(tile: Tile, negatives: Negatives) -> Array:
    if negatives != "random":
        return tile.logits if negatives == "hardest" else -tile.logits
    # A function of the pair's global indices, so the choice does not depend on the devices.
    bits = _scramble(tile.images.statistics.noise[:, None] + tile.texts.statistics.noise[None, :])
    return bits.astype(tile.logits.dtype)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
