"""The scores of an evaluation: their names, and how they follow from ranks."""

import numpy as np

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
