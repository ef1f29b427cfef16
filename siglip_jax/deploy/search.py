"""Exact nearest neighbours in a stored index."""

import heapq
from typing import NamedTuple

import numpy as np

from siglip_jax.deploy.index import Index


class Hit(NamedTuple):
    similarity: float
    name: str
    text: str | None
    digest: bytes


def nearest(index: Index, query: np.ndarray, count: int) -> list[Hit]:
    """The `count` items most similar to the unit vector `query`; of equals, the earlier."""
    best: list[Hit] = []
    for items, vectors in index.batches():
        similarities = np.vecdot(vectors, query)
        rows = np.argsort(-similarities, kind="stable")[:count]
        hits = [Hit(float(similarities[row]), *items[row]) for row in rows]
        best = heapq.nlargest(count, best + hits, key=lambda hit: hit.similarity)
    return best
