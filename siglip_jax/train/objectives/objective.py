"""The objective of a run: the weighted sum of its terms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from siglip_jax.errors import require
from siglip_jax.models.layers import under
from siglip_jax.models.weights import Weights
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.forward import embed, pairing, step_key
from siglip_jax.train.objectives.contrastive import Contrastive
from siglip_jax.train.objectives.pairwise import Pairwise
from siglip_jax.train.objectives.sigmoid import Sigmoid
from siglip_jax.train.objectives.term import Metrics, Term, TermInput, TermOutput
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import TrainState

SCALE_AND_BIAS = ("log_scale", "bias")


class Objective:
    """A term's arrays lie among the weights, under objective/NAME/weights and .../state.

    Attributes:
        lead: The term in charge of t and b: the first pairwise one, or else the first contrastive
            one. If there is neither, they are treated as for the sigmoid loss.
    """

    def __init__(self, terms: Sequence[Term]):
        self.terms: dict[str, Term] = {}
        for number, term in enumerate(terms, 1):
            self.terms[f"{term.name}{number}" if term.name in self.terms else term.name] = term
        pairwise = [term for term in terms if isinstance(term, Pairwise)]
        contrastive = [term for term in terms if isinstance(term, Contrastive)]
        self.lead: Contrastive = (pairwise or contrastive or [Sigmoid()])[0]

    def owns(self, name: str) -> bool:
        return name in SCALE_AND_BIAS or name.startswith("objective/")

    def learns(self, name: str) -> bool:
        """Whether the optimiser trains an array that it `owns`."""
        return self.lead.learns(name) if name in SCALE_AND_BIAS else name.split("/")[2] == "weights"

    def init(self, plan: Plan, weights: Weights, key: Array) -> Weights:
        own: Weights = {}
        for number, (name, term) in enumerate(self.terms.items()):
            own |= _named(name, "weights", term.init_weights(plan, jax.random.fold_in(key, number)))
            own |= _named(name, "state", term.init_state(plan, weights))
        return own

    def loss(self, plan: Plan, state: TrainState, batch: Batch) -> tuple[Array, Metrics, Weights]:
        """The loss, what to log, and new values for the arrays that are not trained."""
        weights, key = state.weights, step_key(state)
        model = plan.network.build(weights, plan.compute, jax.random.fold_in(key, 2**31 - 1))
        images, texts, carried = embed(plan, model, batch, key)
        scale, total, metrics = jnp.exp(weights["log_scale"]), jnp.float32(0), Metrics()
        for number, (name, term) in enumerate(self.terms.items()):
            x = TermInput(
                images=images,
                texts=texts,
                scale=scale,
                bias=weights["bias"],
                pairing=pairing(plan, batch),
                weights=under(f"objective/{name}/weights", weights),
                state=under(f"objective/{name}/state", weights),
                extra=(batch.extras or {}).get(name),
                key=jax.random.fold_in(key, len(batch.index) + number),  # after the examples' keys
                step=state.step,
                model=model,
                batch=batch,
            )
            output = _checked(name, term.loss(x), x)
            total += term.weight * output.loss
            carried |= _named(name, "state", dict(output.state))
            metrics = {**output.metrics, **metrics}
            if len(self.terms) > 1:
                metrics[f"{name}_loss"] = output.loss
        return total, metrics | {"loss": total, "scale": scale}, carried


def _named(term: str, kind: str, arrays: Weights) -> Weights:
    return {f"objective/{term}/{kind}/{name}": jnp.asarray(a) for name, a in arrays.items()}


def _checked(name: str, output: Array | TermOutput, x: TermInput) -> TermOutput:
    loss, metrics, state = output if isinstance(output, TermOutput) else TermOutput(output)
    for key, value in {"loss": loss, **metrics}.items():
        is_scalar = value is not None and jnp.shape(value) == ()
        require(is_scalar, f"the term {name} must give one number as its {key}")
    for key, value in state.items():
        is_known = key in x.state and jnp.shape(value) == x.state[key].shape
        require(is_known, f"the term {name} gave a state {key!r} unlike any of its init_state")
    state = {key: jnp.asarray(value, x.state[key].dtype) for key, value in state.items()}
    return TermOutput(loss, metrics, state)
