"""Any loss that is a sum over single pairs, computed in one pass of the ring."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from siglip_jax.losses.call import Options, checked_gamma, checked_pairs, run_on_devices
from siglip_jax.losses.negatives import Negatives, check_negatives, kept_pairs, with_thresholds
from siglip_jax.losses.one_pass import LocalLoss, differentiable, sum_with_gradients
from siglip_jax.losses.pairs import Backend, Pairs, Tile

# (logits, match, valid) → each pair's loss. Where a pair is not valid, its logit is −∞, it is no
# match, and its loss must be zero.
MaskedFunction = Callable[[Array, Array, Array | bool], Array]
NAMES = "__module__", "__name__", "__qualname__", "__doc__"


class GradientSums(NamedTuple):
    """∂L/∂logit summed over the matching pairs and over the rest. They add up to ∂L/∂b."""

    positive: Array
    negative: Array


def tiled_loss(function: MaskedFunction) -> Callable[..., Any]:
    """The loss that `sigmoid_loss` documents, summing `function` and named after it."""

    @functools.wraps(function, NAMES, updated=())
    def loss(
        image: ArrayLike,
        text: ArrayLike,
        scale: ArrayLike,
        bias: ArrayLike,
        *,
        return_gradient_sums: bool = False,
        focal_gamma: float = 0.0,
        negatives: Negatives = "all",
        keep: int | None = None,
        key: Array | None = None,
        backend: Backend = "xla",
        **options: Unpack[Options],
    ) -> Any:
        check_negatives(negatives, keep, key is not None, backend)
        settings = function, checked_gamma(focal_gamma), negatives, keep
        pairs = checked_pairs(image, text, scale, bias, backend, **options)
        if key is not None:
            pairs = dataclasses.replace(pairs, shared=jax.random.bits(key, (2,), jnp.uint32))
        value, sums = run_on_devices(differentiable, pairs, (_local_loss, *settings))
        return (value, sums) if return_gradient_sums else value

    del vars(loss)["__wrapped__"]  # or `help` would show the signature of `function`
    return loss


def _local_loss(
    pairs: Pairs, function: MaskedFunction, gamma: float, negatives: Negatives, keep: int | None
) -> LocalLoss:
    def of_tile(tile: Tile) -> tuple[tuple[Array, GradientSums], Array]:
        match, valid = tile.match, tile.valid if keep is None else kept_pairs(tile, negatives)
        logits, ones = jnp.where(valid, tile.logits, -jnp.inf), jnp.ones_like(tile.logits)
        # In forward mode, a NaN in a branch that `function` does not take stays out of the result.
        losses, gradient = jax.jvp(lambda x: function(x, match, valid), (logits,), (ones,))
        if gamma != 0:
            errors = jax.nn.sigmoid(jnp.where(match, -logits, logits))
            weights, change = errors**gamma, gamma * (1 - errors) * losses
            gradient = weights * (gradient + jnp.where(match, -change, change))
            losses *= weights
        positive, negative = jnp.where(match, gradient, 0), jnp.where(match, 0, gradient)
        return (losses.sum(), GradientSums(positive.sum(), negative.sum())), gradient

    pairs = pairs if keep is None else with_thresholds(pairs, negatives, keep)
    (loss, sums), gradients = sum_with_gradients(pairs, of_tile, pairs.image_count())
    return loss, gradients, sums
