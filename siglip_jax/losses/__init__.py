"""Contrastive losses in linear memory, on one device or a ring of them.

Three ideas are kept apart. A *pair function* (`sigmoid`, or your own through `pair_loss`) turns
logits and labels into losses; `tiling` applies one to a block of pairs, through XLA or the kernel
in `hopper`; `ring` brings every block together.
"""

from siglip_jax.losses.bias import calibrate_bias, prior_bias
from siglip_jax.losses.custom import pair_loss
from siglip_jax.losses.dense import dense_sigmoid_loss, dense_softmax_loss
from siglip_jax.losses.distillation import Teacher, distillation_loss
from siglip_jax.losses.pairwise import GradientSums
from siglip_jax.losses.rows import wide_ids
from siglip_jax.losses.sigmoid import sigmoid_loss
from siglip_jax.losses.softmax import softmax_loss
from siglip_jax.losses.temperature import dynamic_temperature

__all__ = [
    "GradientSums",
    "Teacher",
    "calibrate_bias",
    "dense_sigmoid_loss",
    "dense_softmax_loss",
    "distillation_loss",
    "dynamic_temperature",
    "pair_loss",
    "prior_bias",
    "sigmoid_loss",
    "softmax_loss",
    "wide_ids",
]
