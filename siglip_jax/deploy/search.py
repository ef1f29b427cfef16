"""Exact nearest neighbours in a stored index."""

import heapq
from typing import NamedTuple

import numpy as np

from siglip_jax.deploy.index import Index
from siglip_jax.errors import UserError
from siglip_jax.inference import Model, load


class Hit(NamedTuple):
    similarity: float
    name: str
    text: str | None
    digest: bytes


def model_of(index: Index, name: str | None = None) -> Model:
    """The model that made the index, from where it was then, or from `name`."""
    name = name or index.header.model
    try:
        model = load(name)
    except UserError as error:
        raise UserError(f"{error} (if the index's model has moved, give --model)") from error
    if model.fingerprint != index.header.fingerprint:
        raise UserError(
            f"{name} has changed since the index was made, or is another model; "
            "run `siglip embed` into a new folder"
        )
    return model


def nearest(index: Index, query: np.ndarray, count: int) -> list[Hit]:
    """The `count` items most similar to the unit vector `query`; of equals, the earlier."""
    best: list[Hit] = []
    for items, vectors in index.batches():
        similarities = np.vecdot(vectors, query)
        rows = np.argsort(-similarities, kind="stable")[:count]
        hits = [Hit(float(similarities[row]), *items[row]) for row in rows]
        best = heapq.nlargest(count, best + hits, key=lambda hit: hit.similarity)
    return best
