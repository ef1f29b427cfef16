"""The scores of an evaluation: their names, and how they follow from ranks."""

from typing import Any

import numpy as np

from siglip_jax.evaluation.ranking import match_ranks

Scores = dict[str, Any]  # as in a run's eval.json

RECALL_AT = (1, 5, 10)
TOP = (1, 5)

# Key: the name shown to people.
SCORES = {
    **{f"zero_shot_top{k}": f"Zero-shot top-{k}" for k in TOP},
    **{f"image_to_text_r{k}": f"Image → text R@{k}" for k in RECALL_AT},
    **{f"text_to_image_r{k}": f"Text → image R@{k}" for k in RECALL_AT},
}
COUNTS = ("images", "captions", "skipped")


def hit_rates(prefix: str, ranks: np.ndarray, depths: tuple[int, ...]) -> dict[str, float]:
    """For each depth k, the fraction of the queries that have a match among their first k."""
    return {f"{prefix}{k}": float(np.mean(ranks < k)) for k in depths}


def rank_scores(
    images: np.ndarray, texts: np.ndarray, matches: np.ndarray, are_classes: bool = False
) -> Scores:
    """Of unit embeddings, given the (image, text) rows that belong together."""
    image_ranks, text_ranks = match_ranks(images, texts, matches)
    pictured = np.unique(matches[:, 1])  # a class with no picture is no query
    return {
        **(hit_rates("zero_shot_top", image_ranks, TOP) if are_classes else {}),
        **hit_rates("image_to_text_r", image_ranks, RECALL_AT),
        **hit_rates("text_to_image_r", text_ranks[pictured], RECALL_AT),
        "images": len(images),
        "captions": len(texts),
    }


def flattened(scores: Scores) -> dict[str, float]:
    """With each source of a mixture under `sources/NAME/`."""
    flat = {key: value for key, value in scores.items() if key != "sources"}
    for name, own in scores.get("sources", {}).items():
        flat |= {f"sources/{name}/{key}": value for key, value in own.items()}
    return flat


def caution(scores: Scores) -> str | None:
    """Why these scores may be higher than new pictures would give."""
    if "trained_on" in scores:
        return (
            f"These are training scores: the model has trained on {scores['trained_on']:,}"
            f" of the {scores['images']:,} pictures, or on copies of them, as far as is known."
        )
    if scores.get("held_out") is False:
        return "These are training scores: the model has trained on this source."
    if "checked_records" in scores:
        return (
            f"Only {scores['checked_records']:,} training records were checked for copies of these "
            "pictures (data.checked_records)."
        )
    return None


def by_source(scores: Scores, before: Scores | None) -> list[tuple[str, Scores, Scores]]:
    """Each source's name (none if there is only one), its scores, and any earlier scores."""
    earlier = list((before or {}).get("sources", {"": before or {}}).values())
    sources = scores.get("sources", {"": scores}).items()
    return [
        (name, own, earlier[number] if len(earlier) == len(sources) else {})
        for number, (name, own) in enumerate(sources)
    ]
