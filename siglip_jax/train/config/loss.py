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
_TERM_KEYS = {
    field.name: (field.name, field.type, field.default)
    for field in (*dataclasses.fields(Sigmoid), *dataclasses.fields(Softmax))
    if field.name not in ("weight", "function")
}
_TermKeys: Any = dataclasses.make_dataclass("_TermKeys", _TERM_KEYS.values(), frozen=True)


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
        takes those of this section's keys that it has, and is not given by the entry itself."""
        given = {k: getattr(self, k) for k in _TERM_KEYS if getattr(self, k) != _TERM_KEYS[k][2]}
        unused = given.keys() - {"bias", "teacher"}  # A softmax config may inherit a first bias.
        terms: list[Term] = []
        for entry in objective or [self.kind]:
            if not isinstance(entry, Term):
                kind, options = find(entry, "term", objectives)
                if not isinstance(kind, type) and callable(kind):
                    kind, options = Pairwise, {"function": kind, **options}
                is_term = isinstance(kind, type) and issubclass(kind, Term)
                require(is_term, f"the objective has {kind!r:.100}, which is no Term and no loss")
                own = {f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given}
                weight = {} if terms or self.label_weight == 1 else {"weight": self.label_weight}
                entry = construct(kind, own | weight | options)
                unused -= own.keys()
            terms.append(entry)
        names = " + ".join(term.name for term in terms)
        require(not unused, f"loss.{min(unused, default='')} does not apply to the loss {names}")
        if self.teacher and self.teacher_weight and not _any(terms, Distillation):
            terms.append(Distillation(self.teacher, weight=self.teacher_weight))
        require(any(term.weight for term in terms), "every loss has the weight 0")
        has_bias = _any(terms, Pairwise) or not _any(terms, Contrastive)
        require(has_bias or not _any(terms, Distillation), f"{names} has no bias, to distil with")
        return terms


def _any(terms: list[Term], kind: type) -> bool:
    return any(isinstance(term, kind) for term in terms)
