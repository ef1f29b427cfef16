"""A temperature that follows the spread of the batch's similarities."""

import dataclasses
from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_pairs, run_on_devices
from siglip_jax.losses.pairs import Pairs, Tile
from siglip_jax.losses.sums import Sums


def dynamic_temperature(
    image: ArrayLike,
    text: ArrayLike,
    *,
    base: float = 0.07,
    delta: float = 0.5,
    **options: Unpack[Options],
) -> Array:
    """τ = τ₀·(1 + tanh(s/δ)), where s is the standard deviation of all N·M cosine similarities.

    s is global, so τ is the same on every device. Pass 1/τ as a loss's `scale`. No gradient flows
    through the result.

    >>> round(float(dynamic_temperature(jnp.eye(2), jnp.eye(2))), 4)  # s = ½
    0.1233

    Args:
        image, text, **options: as for `sigmoid_loss`.
        base: τ₀.
        delta: δ.
    """
    options.pop("bias_offsets", None)
    cosines = checked_pairs(image, text, 1.0, 0.0, **options)
    return base * (1 + jnp.tanh(run_on_devices(_deviation, cosines) / delta))


def _deviation(pairs: Pairs) -> Array:
    def mean_power(power: int, centre: Array | float) -> Array:
        def of_tile(tile: Tile) -> Sums:
            terms = tile.logits**power, jnp.ones_like(tile.logits)
            return Sums([term.sum(where=tile.valid) for term in terms])

        centred = dataclasses.replace(pairs, bias=pairs.bias - centre)
        total, count = pairs.ring.sum(lax.stop_gradient(centred).sum(of_tile).total)
        return total / jnp.maximum(count, 1)

    # Two turns: a fresh model's similarities are nearly equal, and E[x²] − E[x]² would cancel.
    return jnp.sqrt(mean_power(2, mean_power(1, 0.0)))
