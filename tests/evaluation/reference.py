"""Retrieval by brute force, in float64."""

import numpy as np


def ranks(queries, candidates, right):
    """For each query, the first place of a right candidate when wrong ones win all ties."""
    places = []
    for query, wanted in zip(np.float64(queries), right, strict=True):
        scores = [float(np.sum(query * candidate)) for candidate in np.float64(candidates)]
        order = sorted(range(len(scores)), key=lambda at: (-scores[at], at in wanted))
        places.append(min((order.index(at) for at in wanted), default=np.inf))
    return np.array(places)


def both_ranks(images, texts, matches):
    of_image = [{j for i, j in matches if i == image} for image in range(len(images))]
    of_text = [{i for i, j in matches if j == text} for text in range(len(texts))]
    return ranks(images, texts, of_image), ranks(texts, images, of_text)


def unit(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
