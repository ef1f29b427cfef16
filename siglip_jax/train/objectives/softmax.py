"""CLIP's softmax loss as a term."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from jax import Array

from siglip_jax.errors import require
from siglip_jax.losses import softmax_loss
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.objectives.contrastive import Contrastive, calibrated_bias
from siglip_jax.train.objectives.term import TermInput
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState


@dataclass(frozen=True, kw_only=True)
class Softmax(Contrastive):
    DEFAULT_SCALE: ClassVar[float] = 1 / 0.07
    MAX_SCALE: ClassVar[float] = 100.0

    direction: Literal["both", "image_to_text", "text_to_image"] = "both"
    focal_gamma: float = 0.0
    backend: Literal["xla", "hopper"] = "xla"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.focal_gamma >= 0, "loss.focal_gamma must not be negative")

    def loss(self, x: TermInput) -> Array:
        variant: dict[str, Any] = {"focal_gamma": self.focal_gamma, "backend": self.backend}
        variant |= x.pairing
        return softmax_loss(x.images, x.texts, x.scale, direction=self.direction, **variant)

    def learns(self, name: str) -> bool:
        return name != "bias" and super().learns(name)

    def before_saving(self, plan: Plan, state: TrainState, batch: Batch) -> TrainState:
        """It learns no bias. Its models get a calibrated one, so that they give probabilities and
        the sigmoid loss can carry on from them."""
        return state.with_scalar("bias", float(calibrated_bias(plan, state, batch)))
