"""What a term of the objective is."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from jax import Array

from siglip_jax.errors import UserError, require
from siglip_jax.train.config.choices import check_choices
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.plan import Plan

if TYPE_CHECKING:  # The step runs without the data's libraries.
    from siglip_jax.train.feed.feed import Feed

Arrays = dict[str, Array]
Metrics = dict[str, Array]  # scalars


class TermInput(NamedTuple):
    """One global batch, as a term sees it inside the compiled step."""

    images: Array  # [N, d] embeddings, not normalised
    texts: Array  # [M, d]: each image's caption, followed by its hard negatives if it has any
    scale: Array  # t
    bias: Array  # b
    pairing: dict[str, Any]  # ids, masks and the mesh, as keywords for `siglip_jax.losses`
    weights: Arrays  # the term's own
    state: Arrays  # the term's own
    extra: Any  # what the term's `prepare` made for this batch
    key: Array  # for this term and this step
    step: Array  # steps finished
    model: Any  # the NNX module, around the weights that are being differentiated
    batch: Batch


class TermOutput(NamedTuple):
    loss: Array
    metrics: Mapping[str, Array] = {}
    state: Mapping[str, Array] = {}  # new values for any of the term's state


@dataclass(frozen=True, kw_only=True)
class Term:
    """A subclass defines `loss`. If it is a frozen dataclass, its fields are its config keys."""

    weight: float = 1.0  # multiplies its loss

    def __post_init__(self) -> None:
        require(0 <= self.weight < math.inf, "the weight of a loss must be 0 or more")
        kind = type(self).__name__
        for field in fields(self):  # The constructor would silently put the inherited default back.
            if getattr(type(self), field.name, field.default) is not field.default:
                raise UserError(f"to set {field.name}, make {kind} a frozen dataclass")
        check_choices(self, "loss")

    @property
    def name(self) -> str:
        """Beside other terms, its loss is logged as NAME_loss."""
        return type(self).__name__.lower()

    def loss(self, x: TermInput) -> Array | TermOutput:
        raise NotImplementedError

    def init_weights(self, plan: Plan, key: Array) -> Arrays:
        """Arrays that are trained with the model. The embeddings are `plan.network.width` wide."""
        return {}

    def init_state(self, plan: Plan, weights: Arrays) -> Arrays:
        """Arrays that `loss` carries from step to step, given the model's starting `weights`."""
        return {}

    def prepare(self, plan: Plan, feed: "Feed") -> Callable[[Batch], Any] | None:
        """Called at each launch. Gives a function that makes a batch's `extra`, before the step."""
        return None

    def abstract_extra(self, plan: Plan, batch: Batch) -> tuple[Any, Any]:
        """For a dry run: the shapes of `extra`, and of what `prepare` keeps on the devices."""
        return None, None
