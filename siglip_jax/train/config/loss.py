"""The `loss:` section of a config: which pairs match, and settings for the objective's terms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from siglip_jax.errors import require
from siglip_jax.train import objectives
from siglip_jax.train.config.choices import check_choices
from siglip_jax.train.config.plugins import construct, find
from siglip_jax.train.objectives import Contrastive, Distillation, Pairwise, Sigmoid, Softmax, Term

# The keys, types and defaults that the two built-in losses declare.
_FIELDS = {
    f.name: (f.name, f.type, f.default) for t in (Sigmoid, Softmax) for f in dataclasses.fields(t)
}
del _FIELDS["weight"], _FIELDS["function"]
_TermKeys: Any = dataclasses.make_dataclass("_TermKeys", _FIELDS.values(), frozen=True)


@dataclasses.dataclass(frozen=True)
class LossConfig(_TermKeys):
    kind: Literal["sigmoid", "softmax"] = "sigmoid"  # unless the config has an `objective`
    match_repeats: bool = True  # pairs that share a picture or a caption count as matches
    class_bias: bool = False  # a further bias for each class, from its frequency
    teacher_weight: float = 1.0  # of the distillation loss, if there is a `teacher`
    label_weight: float = 1.0  # of the loss on the pairs themselves; 0 leaves only distillation

    def __post_init__(self) -> None:
        check_choices(self, "loss")

    def terms(self, objective: Sequence[Any] = ()) -> list[Term]:
        """Each entry is a `Term`, which stays as it is, or something to make one from. That then
        takes those of this section's keys that it has, unless the entry itself gives them."""
        given = {k: v for k, v in vars(self).items() if v != getattr(LossConfig, k)}
        unused = given.keys() - {"kind", "match_repeats", "class_bias"}

        def made(entry: Any) -> Term:
            kind, options = find(entry, "term", objectives)
            if isinstance(kind, Term) and not options:
                return kind
            if callable(kind) and not isinstance(kind, type):
                kind, options = Pairwise, {"function": kind, **options}
            is_term = isinstance(kind, type) and issubclass(kind, Term)
            require(is_term, f"the objective has {kind!r:.100}, which is no Term and no loss")
            keys = {field.name: field.name for field in dataclasses.fields(kind)}
            if issubclass(kind, Contrastive | Distillation):
                keys["weight"] = "teacher_weight" if kind is Distillation else "label_weight"
            unused.difference_update(keys.values())
            inherited = {name: given[key] for name, key in keys.items() if key in given}
            return construct(kind, inherited | options)

        terms = list(map(made, objective or [self.kind]))
        if self.teacher and self.teacher_weight and not _any(terms, Distillation):
            terms.append(made(Distillation))
        names, has_bias = " + ".join(term.name for term in terms), not _any(terms, Softmax)
        # A config may inherit these from one with another loss, or with a teacher.
        unused -= {"teacher_weight"} if has_bias else {"teacher_weight", "bias"}
        require(not unused, f"loss.{min(unused, default='')} does not apply to the loss {names}")
        require(any(term.weight for term in terms), "every loss has the weight 0")
        has_bias |= _any(terms, Pairwise)
        require(has_bias or not _any(terms, Distillation), f"{names} has no bias, to distil with")
        return terms


def _any(terms: list[Term], kind: type) -> bool:
    return any(isinstance(term, kind) for term in terms)
