"""Score a model on arrays that need no preprocessing: retrieval both ways."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from siglip_jax.data.arrays import Ready
from siglip_jax.data.division import Division
from siglip_jax.data.skips import SkipLog
from siglip_jax.evaluation.evaluate import Evaluation
from siglip_jax.evaluation.scores import rank_scores
from siglip_jax.inference.runtime import Tower
from siglip_jax.sharding import gather_arrays, in_step


def evaluate_arrays(
    embed: Callable[[Tower, Any], np.ndarray],
    source: Ready,
    limit: int | None,
    division: Division | None,
) -> Evaluation:
    """As `evaluate`: equal arrays are one picture, or one caption. Every host must call it."""
    no_rows = jax.tree.map(lambda array: array[:0], source.example[:4])
    parts = []
    for batch in in_step(source.in_order(limit, jax.process_index(), jax.process_count())):
        images, texts, image_ids, text_ids = batch[:4] if batch else no_rows
        parts.append((embed("image", images), embed("text", texts), image_ids, text_ids))
    images, texts, image_ids, text_ids = (
        np.concatenate(gather_arrays(np.concatenate(column))) for column in zip(*parts, strict=True)
    )
    pictures, first_images, rows = np.unique(image_ids, return_index=True, return_inverse=True)
    _, first_texts, columns = np.unique(text_ids, return_index=True, return_inverse=True)
    matches = np.column_stack([rows, columns])
    scores = rank_scores(images[first_images], texts[first_texts], matches) | {"skipped": 0}
    if seen := division and division.trained.intersection(pictures.tolist()):
        scores |= {"held_out": False, "trained_on": len(seen)}
    return Evaluation(scores, None, SkipLog())
