"""The optimiser and its schedule. Weights are picked by name: stacked layers defeat `ndim`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from siglip_jax.models.weights import Weights
from siglip_jax.train.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, steps: int, step: jax.Array) -> jax.Array:
    """A linear warm-up and then a cosine decay. Neither the first nor the last step is at zero."""
    warmup = round(config.warmup * steps)
    decay = optax.cosine_decay_schedule(1.0, max(1, steps - warmup))(step - warmup)
    return config.learning_rate * jnp.where(step < warmup, (step + 1) / max(1, warmup), decay)


def make_optimizer(
    config: OptimizerConfig, pretrained_image: bool = False
) -> optax.GradientTransformation:
    """Turns gradients into the move per unit of learning rate, which the step subtracts."""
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

    def factor(name: str, _: jax.Array) -> float:
        if in_image_trunk(name):
            return image_factor
        return config.text_lr_factor if name.startswith("text/") else 1.0

    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(config.clip_norm)),
        (config.kind, _direction(config)),
        ("decay", optax.add_decayed_weights(config.weight_decay, decayed)),
        ("towers", _scale_each(factor)),
    )


def _direction(config: OptimizerConfig) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(config.b1, config.b2)
    match config.kind:
        case "lion":
            return optax.scale_by_lion(config.b1, config.b2)
        case "adafactor":  # As in "Scaling Vision Transformers": capped β₂ and bf16 momentum.
            return optax.chain(
                optax.scale_by_factored_rms(
                    decay_rate_fn=lambda step, power: jnp.minimum(
                        config.b2, 1 - (step + 1.0) ** -power
                    )
                ),
                optax.ema(config.b1, debias=False, accumulator_dtype=jnp.bfloat16),
            )
        case "muon":
            return optax.partition({True: _muon(config), False: adam}, _kernels)
    return adam


def _kernels(weights: Weights) -> dict[str, bool]:
    return {name: name.endswith("/kernel") for name in weights}


def _muon(config: OptimizerConfig) -> optax.GradientTransformation:
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.chain(
        optax.contrib.scale_by_muon(
            beta=config.b1,
            weight_dimension_numbers=lambda moves: jax.tree.map(lambda _: matrix, moves),
        ),
        # To the size of a typical AdamW move, so that one learning rate serves both.
        _scale_each(lambda _, move: 0.2 * math.sqrt(max(move.shape[-2:]))),
    )


def _scale_each(factor: Callable[[str, jax.Array], float]) -> optax.GradientTransformation:
    return optax.stateless(
        lambda moves, _: jax.tree.map_with_path(
            lambda path, move: factor(path[0].key, move) * move, moves
        )
    )
