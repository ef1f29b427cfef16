"""Setting the bias from outside the optimiser: at the start, and when the batch size changes."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from siglip_jax.errors import UserError
from siglip_jax.losses import calibrate_bias, prior_bias
from siglip_jax.sharding import gather_arrays
from siglip_jax.train.objective import Batch, embed, pairing
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState, place
from siglip_jax.train.step import step_key

ROOT_OFFSET = 5e-4


class BiasControl:
    def __init__(self, plan: Plan):
        self._plan = plan
        self._calibrate = jax.jit(functools.partial(_calibrated, plan))

    def before_step(self, state: TrainState, batch: Batch, last_size: int | None) -> TrainState:
        """`last_size` is the size of the run's previous batch, if it has had one."""
        if self._plan.config.loss.kind == "softmax" or last_size == len(batch.valid):
            return state
        if last_size is None:
            return _with_bias(state, self._initial(state, batch))
        shift = self._prior(batch, len(batch.valid)) - self._prior(batch, last_size)
        return _with_bias(state, float(state.weights["bias"]) + shift)

    def before_saving(self, state: TrainState, batch: Batch) -> TrainState:
        """The softmax loss learns no bias. Its models get a calibrated one, so that they give
        probabilities and the sigmoid loss can carry on from them."""
        if self._plan.config.loss.kind == "sigmoid":
            return state
        bias = float(self._calibrate(state, batch))
        return _with_bias(state, bias) if math.isfinite(bias) else state

    def _initial(self, state: TrainState, batch: Batch) -> float:
        config = self._plan.config
        if isinstance(config.loss.bias, float):
            return config.loss.bias
        if config.loss.bias is None and config.init and config.init_text:
            return float(state.weights["bias"])
        prior = self._prior(batch, len(batch.valid))
        if config.loss.bias == "prior":
            return prior
        bias = float(self._calibrate(state, batch))
        # Exactly at the root the gradient is rounding noise. Adam would turn that into a whole
        # step, in a direction that depends on the number of devices.
        return bias - ROOT_OFFSET if math.isfinite(bias) else prior

    def _prior(self, batch: Batch, size: int) -> float:
        """The prior for batches of `size` in which pairs repeat as often as they do in `batch`."""
        rate = _repeat_rate(batch) if self._plan.config.loss.match_repeats else 0.0
        if rate == 1:
            raise UserError(
                "every pair in a batch has the same picture or caption, so there is nothing to "
                "tell apart; check the source with `siglip data`, or use a larger batch"
            )
        return prior_bias(size, matches=size + rate * size * (size - 1))


def _calibrated(plan: Plan, state: TrainState, batch: Batch) -> Array:
    images, texts = embed(plan, state.weights, batch, step_key(state))
    scale = jnp.exp(state.weights["log_scale"])
    return calibrate_bias(images, texts, scale, **pairing(plan, batch))


def _with_bias(state: TrainState, bias: float) -> TrainState:
    return state._replace(weights=state.weights | {"bias": place(bias, state.weights["bias"])})


def _repeat_rate(batch: Batch) -> float:
    """The share of off-diagonal pairs that have the same picture or the same caption."""

    def whole(array: Array) -> np.ndarray:
        local = np.concatenate([shard.data for shard in array.addressable_shards])
        return np.concatenate(gather_arrays(local))

    def equal_pairs(ids: np.ndarray) -> int:
        return int((np.unique(ids, axis=0, return_counts=True)[1] ** 2).sum())

    ids = whole(batch.ids)[whole(batch.valid)]
    matches = equal_pairs(ids[:, 0]) + equal_pairs(ids[:, 1]) - equal_pairs(ids)
    return (matches - len(ids)) / max(1, len(ids) * (len(ids) - 1))
