"""The optimiser and its schedule. Weights are picked by name: stacked layers defeat `ndim`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from siglip_jax.errors import require
from siglip_jax.models.weights import Weights
from siglip_jax.train.config.choices import check_choices
from siglip_jax.train.plan import Plan


@dataclass(frozen=True)
class OptimizerConfig:
    # "auto" is Muon from scratch, and AdamW if any weights are trained already.
    kind: Literal["auto", "adamw", "adafactor", "lion", "muon"] = "auto"
    learning_rate: float = 1e-3
    warmup: float = 0.05  # the fraction of all steps, at the start, in which the rate rises
    schedule: Literal["cosine", "linear", "rsqrt", "constant"] = "cosine"  # after the warm-up
    cooldown: float = 0.0  # the fraction, at the end, in which the rate also falls linearly to zero
    weight_decay: float = 0.1  # times the learning rate, on kernels only
    b1: float = 0.9
    b2: float = 0.95
    clip_norm: float = 1.0
    # By default, a pretrained image tower beside new weights gets 0.1 of the rate and no decay.
    image_lr_factor: float | None = None
    text_lr_factor: float = 1.0
    decay_image: bool | None = None

    def __post_init__(self) -> None:
        check_choices(self, "optimizer")
        for name in ("learning_rate", "weight_decay", "image_lr_factor", "text_lr_factor"):
            value = getattr(self, name) or 0
            require(0 <= value < math.inf, f"optimizer.{name} must be 0 or more")
        for name in ("b1", "b2"):
            require(0 <= getattr(self, name) < 1, f"optimizer.{name} must be from 0 to below 1")
        for name in ("warmup", "cooldown"):
            require(0 <= getattr(self, name) <= 1, f"optimizer.{name} is a fraction, from 0 to 1")
        require(self.clip_norm > 0, "optimizer.clip_norm must be positive")


def optimizer_at(plan: Plan, step: Array) -> tuple[Any, dict[str, Array]]:
    """The optimiser for `step`, and what there is to log about it.

    The configured one takes its rate from outside its state, so a resumed run can change length.
    """
    if plan.optimizer:
        return plan.optimizer, {}
    config = plan.config
    rate = learning_rate(config.optimizer, plan.steps, step)
    optimizer = make_optimizer(config.optimizer, rate, config.image_pretrained_apart)
    return optimizer, {"learning_rate": rate}


def learning_rate(config: OptimizerConfig, steps: int, step: Array) -> Array:
    """A linear warm-up, the schedule, and a linear cooldown. No step is at zero."""
    warmup, cooldown = round(config.warmup * steps), round(config.cooldown * steps)
    rest, done = max(1, steps - warmup), step - warmup
    decay = {
        "cosine": lambda: optax.cosine_decay_schedule(1.0, rest)(done),
        "linear": lambda: 1 - done / rest,
        "rsqrt": lambda: jnp.sqrt(max(1, warmup) / (step + 1)),
        "constant": lambda: 1.0,
    }[config.schedule]()
    factor = jnp.where(step < warmup, (step + 1) / max(1, warmup), decay)
    if cooldown:
        factor *= jnp.minimum(1, (steps - step) / cooldown)
    return config.learning_rate * factor


def make_optimizer(
    config: OptimizerConfig, rate: Array | float, pretrained_image: bool = False
) -> optax.GradientTransformationExtraArgs:
    decay_image = not pretrained_image if config.decay_image is None else config.decay_image
    image_factor = config.image_lr_factor
    if image_factor is None:
        image_factor = 0.1 if pretrained_image else 1.0

    def in_image_trunk(name: str) -> bool:
        return name.startswith("image/") and not name.startswith("image/head/")

    def decayed(weights: Weights) -> dict[str, bool]:
        return {
            n: n.endswith("/kernel") and (decay_image or not in_image_trunk(n)) for n in weights
        }

    def factor(name: str, _: Array) -> float:
        if in_image_trunk(name):
            return image_factor
        return config.text_lr_factor if name.startswith("text/") else 1.0

    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(config.clip_norm)),
        (config.kind, _PRECONDITIONERS[config.kind](config)),
        ("decay", optax.add_decayed_weights(config.weight_decay, decayed)),
        ("towers", _scale_each(factor)),
        ("rate", optax.scale(-rate)),
    )


def _adam(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.b1, config.b2)


def _adafactor(config: OptimizerConfig) -> optax.GradientTransformation:
    """As in "Scaling Vision Transformers": capped β₂ and bf16 momentum."""
    return optax.chain(
        optax.scale_by_factored_rms(
            decay_rate_fn=lambda step, power: jnp.minimum(config.b2, 1 - (step + 1.0) ** -power)
        ),
        optax.ema(config.b1, debias=False, accumulator_dtype=jnp.bfloat16),
    )


def _muon(config: OptimizerConfig) -> optax.GradientTransformation:
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            beta=config.b1,
            weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: matrix, updates),
        ),
        # To the size of a typical AdamW update, so that one learning rate serves both.
        _scale_each(lambda _, update: 0.2 * math.sqrt(max(update.shape[-2:]))),
    )
    return optax.partition(
        {True: muon, False: _adam(config)},
        lambda weights: {name: name.endswith("/kernel") for name in weights},
    )


_PRECONDITIONERS: dict[str, Callable[[OptimizerConfig], optax.GradientTransformation]] = {
    "adamw": _adam,
    "adafactor": _adafactor,
    "lion": lambda config: optax.scale_by_lion(config.b1, config.b2),
    "muon": _muon,
}


def _scale_each(factor: Callable[[str, Array], float]) -> optax.GradientTransformation:
    return optax.stateless(
        lambda updates, _: jax.tree.map_with_path(
            lambda path, update: factor(path[0].key, update) * update, updates
        )
    )
