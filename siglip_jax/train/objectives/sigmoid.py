"""SigLIP's sigmoid loss as a term."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from siglip_jax.errors import require
from siglip_jax.losses import sigmoid_loss
from siglip_jax.train.objectives.pairwise import Pairwise
from siglip_jax.train.objectives.term import TermInput, TermOutput


@dataclass(frozen=True, kw_only=True)
class Sigmoid(Pairwise):
    function: Callable[..., Any] = field(default_factory=lambda: sigmoid_loss, init=False)
    focal_gamma: float = 0.0
    backend: Literal["xla", "hopper"] = "xla"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.focal_gamma >= 0, "loss.focal_gamma must not be negative")

    def loss(self, x: TermInput, **variant: Any) -> TermOutput:
        return super().loss(x, focal_gamma=self.focal_gamma, backend=self.backend, **variant)
