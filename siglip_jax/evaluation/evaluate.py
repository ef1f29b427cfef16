"""Score a model on a source: retrieval both ways, and zero-shot classification."""

import dataclasses
import os

from siglip_jax.data.division import Division
from siglip_jax.data.records import Source
from siglip_jax.data.skips import SkipLog
from siglip_jax.data.sources import SourceSpec, open_source
from siglip_jax.data.subsets import limited
from siglip_jax.evaluation.config import EvalConfig
from siglip_jax.evaluation.embeddings import Advance, Embedder, embed_source
from siglip_jax.evaluation.samples import Samples, sample_retrievals
from siglip_jax.evaluation.scores import Scores, rank_scores
from siglip_jax.evaluation.tasks import retrieval_task, zero_shot_task
from siglip_jax.inference import load
from siglip_jax.storage import PathLike


@dataclasses.dataclass(frozen=True)
class Evaluation:
    scores: Scores  # fractions of 1, then the counts of images, captions and skipped
    samples: Samples | None
    skipped: SkipLog


def evaluate(
    model: Embedder | PathLike,
    source: SourceSpec,
    *,
    limit: int | None = None,
    samples: bool = True,
    advance: Advance | None = None,
    division: Division | None = None,
) -> Evaluation:
    """Score the first `limit` records. Every host must call it, and gets the same result.

    A SOURCE or a dataset is opened as `siglip eval` does: at its test split if it has one, and
    with a `limit` spread over its classes. A `Source` is taken as it is.

    `samples` takes a second pass over the source, to fetch a few pictures. If the run's `division`
    shows that it has trained on any of the pictures, the scores say so.
    """
    if isinstance(source, str | os.PathLike):
        source = limited(EvalConfig(source=os.fspath(source)).open(), limit)
    elif not isinstance(source, Source):
        source = limited(open_source(source), limit)
    if isinstance(model, str | os.PathLike):
        model = load(model)
    embedded = embed_source(model, source, limit=limit, advance=advance)
    if not embedded.entries:
        raise embedded.skipped.nothing_usable(source.name)
    if source.class_names:
        task = zero_shot_task(model, embedded, source.class_names, source.templates)
    else:
        task = retrieval_task(model, embedded)
    scores = rank_scores(task.images, task.texts, task.matches, bool(source.class_names))
    scores["skipped"] = embedded.skipped.count
    has_seen = (division or Division()).has_seen
    if seen := {one.image_id for one in embedded.entries if has_seen(one.image_id, one.name_id)}:
        scores |= {"held_out": False, "trained_on": len(seen)}
    return Evaluation(
        scores, sample_retrievals(task, source) if samples else None, embedded.skipped
    )
