"""Keeping only some of each image's negatives. A first turn of the ring finds the thresholds."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array, lax

from siglip_jax.losses.pairs import Backend, Pairs, Tile
from siglip_jax.losses.sums import Largest, Sums

Negatives = Literal["all", "hardest", "easiest", "random"]


def check_negatives(
    negatives: Negatives, keep: int | None, has_key: bool, backend: Backend
) -> None:
    if negatives not in get_args(Negatives):
        raise ValueError(f"negatives must be one of {get_args(Negatives)}, got {negatives!r}")
    if (negatives == "all") != (keep is None) or (keep is not None and keep < 1):
        raise ValueError("give negatives= together with keep=, the number to keep for each image")
    if negatives == "random" and not has_key:
        raise ValueError("negatives='random' needs key=")
    if backend == "hopper" and negatives != "all":
        raise ValueError(f"backend='hopper' uses all negatives; {negatives!r} needs backend='xla'")


def with_thresholds(pairs: Pairs, negatives: Negatives, keep: int) -> Pairs:
    """Gives each image the least rank that is kept. `pairs.shared` holds any random seeds."""
    noise: list[Array | None] = [None, None]
    if negatives == "random":
        indices = (pairs.global_index(rows) for rows in (pairs.images, pairs.texts))
        noise = [_scramble(pairs.shared[k] + i.astype(jnp.uint32)) for k, i in enumerate(indices)]
    noisy = pairs.with_statistics(*({"noise": side} for side in noise))
    count = min(keep, pairs.ring.size * pairs.texts.length) + 1

    def largest(tile: Tile) -> Sums:
        return Sums(per_image=Largest.of(_rank(tile, negatives), tile.valid & ~tile.match, count))

    ranks = lax.stop_gradient(noisy).sum(largest).per_image.sorted()
    # Halfway to the first one dropped, so that rounding in the next turn cannot move the cut.
    threshold = ranks[:, -2] / 2 + ranks[:, -1] / 2
    return pairs.with_statistics({"noise": noise[0], "threshold": threshold}, {"noise": noise[1]})


def kept_pairs(tile: Tile, negatives: Negatives) -> Array:
    """The valid pairs, less the negatives that are dropped."""
    kept = _rank(tile, negatives) >= tile.images.statistics["threshold"][:, None]
    return tile.valid & (tile.match | kept | jnp.isnan(tile.logits))


def _rank(tile: Tile, negatives: Negatives) -> Array:
    if negatives != "random":
        return tile.logits if negatives == "hardest" else -tile.logits
    # A function of the pair's global indices, so the choice does not depend on the devices.
    bits = _scramble(tile.images.statistics["noise"][:, None] + tile.texts.statistics["noise"])
    return bits.astype(tile.logits.dtype)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
