"""The `loss:` section of a config: which loss, and what happens to t and b."""

import math
from dataclasses import dataclass
from typing import Literal

from siglip_jax.errors import require


@dataclass(frozen=True)
class LossConfig:
    kind: Literal["sigmoid", "softmax"] = "sigmoid"
    match_repeats: bool = True  # pairs that share a picture or a caption count as matches
    backend: Literal["xla", "hopper"] = "xla"

    # Where t and b start. By default: as in `init`, or else t = 10 (1/0.07 for softmax) and b
    # calibrated on the first batch. With "none", b is 0 for good.
    scale: float | Literal["teacher"] | None = None
    bias: float | Literal["calibrated", "prior", "teacher", "none"] | None = None
    scale_policy: Literal["learned", "frozen", "dynamic"] = "learned"
    bias_policy: Literal["learned", "frozen", "reset"] = "learned"
    policy_every: int = 1000  # steps between resets of b, and between updates of a dynamic t
    class_bias: bool = False  # a further bias for each class, from its frequency

    focal_gamma: float = 0.0
    direction: Literal["both", "image_to_text", "text_to_image"] = "both"
    negatives: Literal["all", "hardest", "easiest", "random"] = "all"
    keep: int | None = None  # negatives for each image, unless all are kept

    teacher: str | None = None  # a MODEL to distil, or to take t or b from
    teacher_weight: float = 1.0  # of the distillation loss
    label_weight: float = 1.0  # of the loss on the pairs themselves; 0 leaves only distillation

    def __post_init__(self) -> None:
        scale, bias = (x if isinstance(x, float) else 1.0 for x in (self.scale, self.bias))
        require(0 < scale < math.inf, "loss.scale must be positive")
        require(math.isfinite(bias), "loss.bias must be finite")
        require(
            self.bias != "none" or self.bias_policy != "reset", "there is no loss.bias to reset"
        )
        require(self.policy_every > 0, "loss.policy_every must be positive")
        require(self.focal_gamma >= 0, "loss.focal_gamma must not be negative")
        if self.negatives == "all":
            require(self.keep is None, "loss.keep needs loss.negatives")
        else:
            require(self.keep and self.keep > 0, "loss.negatives needs a positive loss.keep")
        require(self.teacher or "teacher" not in (self.scale, self.bias), "loss.teacher is not set")
        require(min(self.label_weight, self.teacher_weight) >= 0, "a loss's weight is negative")
        require(self.distils or self.label_weight, "loss.label_weight 0 needs a loss.teacher")
        if self.kind == "sigmoid":
            require(self.direction == "both", "loss.direction needs loss.kind softmax")
        else:
            require(self.negatives == "all", "loss.negatives needs loss.kind sigmoid")
            require(self.bias_policy == "learned", "loss.bias_policy needs loss.kind sigmoid")
            require(not self.distils, "distilling a loss.teacher needs loss.kind sigmoid")

    @property
    def distils(self) -> bool:
        return bool(self.teacher and self.teacher_weight)

    def learns(self, name: str) -> bool:
        """Whether the optimiser moves "log_scale", or "bias"."""
        if name == "log_scale":
            return self.scale_policy == "learned"
        return self.kind == "sigmoid" and self.bias != "none" and self.bias_policy != "frozen"
