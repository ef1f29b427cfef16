"""Any loss of single pairs as a term: where b starts, and how it changes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Literal

import numpy as np
from jax import Array

from siglip_jax.errors import require
from siglip_jax.losses import prior_bias
from siglip_jax.sharding import gather_arrays, own_rows
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.objectives.contrastive import Contrastive, Values, calibrated_bias
from siglip_jax.train.objectives.term import TermInput, TermOutput
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState

ROOT_OFFSET = 5e-4


@dataclass(frozen=True, kw_only=True)
class Pairwise(Contrastive):
    """`function` has the signature of `sigmoid_loss`, as what `losses.pair_loss` returns does."""

    function: Callable[..., Any] = field(kw_only=False)
    # The first b: by default the model's own, or else calibrated. With "none", b is 0 for good.
    bias: float | Literal["calibrated", "prior", "teacher", "none"] | None = None
    bias_policy: Literal["learned", "frozen", "reset"] = "learned"
    negatives: Literal["all", "hardest", "easiest", "random"] = "all"
    keep: int | None = None  # negatives for each image, unless all are kept

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            callable(self.function)
            and "return_gradient_sums" in signature(self.function).parameters,
            f"{self.name} lacks the signature of sigmoid_loss: wrap a function of (logits, match) "
            "in losses.pair_loss, or write a Term",
        )
        is_finite = not isinstance(self.bias, float) or math.isfinite(self.bias)
        require(is_finite, "loss.bias must be finite")
        if self.bias_policy == "reset":
            require(self.bias != "none", "there is no loss.bias to reset")
        if self.negatives == "all":
            require(self.keep is None, "loss.keep needs loss.negatives")
        else:
            require(self.keep and self.keep > 0, "loss.negatives needs a positive loss.keep")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "pairwise").removesuffix("_loss")

    def loss(self, x: TermInput, **variant: Any) -> TermOutput:
        variant |= {"negatives": self.negatives, "keep": self.keep, "key": x.key}
        loss, sums = self.function(
            x.images, x.texts, x.scale, x.bias, return_gradient_sums=True, **variant, **x.pairing
        )
        metrics = {
            "bias": x.bias,
            "positive_gradient": sums.positive,
            "negative_gradient": sums.negative,
            "gradient_balance": -sums.negative / sums.positive,
        }
        return TermOutput(loss, metrics)

    def learns(self, name: str) -> bool:
        is_fixed = name == "bias" and (self.bias == "none" or self.bias_policy == "frozen")
        return super().learns(name) and not is_fixed

    def starting_values(self, given: Mapping[str, Any]) -> Values:
        values = super().starting_values(given)
        if self.bias == "teacher":
            return values | self._teachers("bias")
        constant = 0.0 if self.bias == "none" else self.bias
        return values | ({"bias": constant} if isinstance(constant, int | float) else {})

    def before_step(
        self, plan: Plan, state: TrainState, batch: Batch, step: int, last_size: int | None
    ) -> TrainState:
        state, size = super().before_step(plan, state, batch, step, last_size), len(batch.valid)
        if last_size is None:
            return self._with_first_bias(plan, state, batch)
        if self.bias_policy == "reset" and step % self.policy_every == 0:
            return state.with_scalar("bias", _prior(plan, batch, size))
        if size != last_size and self.bias != "none":
            shift = _prior(plan, batch, size) - _prior(plan, batch, last_size)
            return state.with_scalar("bias", float(state.weights["bias"]) + shift)
        return state

    def resets_before(self, step: int) -> int:
        is_reset = self.bias_policy == "reset"
        return step // self.policy_every if is_reset else super().resets_before(step)

    def _with_first_bias(self, plan: Plan, state: TrainState, batch: Batch) -> TrainState:
        """Where it depends on the first batch."""
        start = "calibrated" if self.bias is None and not plan.starts_with_bias else self.bias
        if start not in ("calibrated", "prior"):
            return state
        prior = _prior(plan, batch, len(batch.valid))
        root = float(calibrated_bias(plan, state, batch)) if start == "calibrated" else math.nan
        # Exactly at the root the gradient is rounding noise. Adam would turn that into a whole
        # step, in a direction that depends on the number of devices.
        return state.with_scalar("bias", root - ROOT_OFFSET if math.isfinite(root) else prior)


def _prior(plan: Plan, batch: Batch, size: int) -> float:
    """The prior for batches of `size` in which pairs repeat as often as they do in `batch`."""

    def whole(array: Array) -> np.ndarray:
        return np.concatenate(gather_arrays(own_rows(array)))

    images = whole(batch.ids)[whole(batch.valid)]
    texts = whole(batch.ids if batch.text_ids is None else batch.text_ids)[whole(batch.text_mask)]
    rate = 0.0  # of matches, among the pairs other than each image and its own caption
    if plan.config.loss.match_repeats:
        either = sum(_equal_pairs(images[:, column], texts[:, column]) for column in (0, 1))
        matches = either - _equal_pairs(images, texts)
        rate = (matches - len(images)) / max(1, len(images) * (len(texts) - 1))
    require(
        rate < 1,
        "every pair in a batch has the same picture or caption, so there is nothing to "
        "tell apart; check the source with `siglip data`, or use a larger batch",
    )
    count = max(size, round(size * len(texts) / max(1, len(images))))
    return prior_bias(size, texts=count, matches=size + rate * size * (count - 1))


def _equal_pairs(left: np.ndarray, right: np.ndarray) -> int:
    distinct, numbers = np.unique(np.concatenate([left, right]), axis=0, return_inverse=True)
    sides = np.split(numbers.ravel(), [len(left)])
    return int(np.dot(*(np.bincount(side, minlength=len(distinct)) for side in sides)))
