"""A few retrievals with their pictures, for people to look at."""

from typing import NamedTuple

import numpy as np

from siglip_jax.data.contact_sheet import thumbnail_uri
from siglip_jax.data.records import Source
from siglip_jax.evaluation.embeddings import own_records
from siglip_jax.evaluation.tasks import Task
from siglip_jax.sharding import failing_together, gather_json

QUERIES, RESULTS = 4, 5


class Result(NamedTuple):
    content: str  # a caption, or a picture as a data URI
    similarity: float
    match: bool


class Retrieval(NamedTuple):
    query: str
    results: list[Result]


class Samples(NamedTuple):
    text_to_image: list[Retrieval]
    image_to_text: list[Retrieval]


Ranking = dict[int, list[tuple[int, float, bool]]]  # query: (candidate, similarity, match)


def sample_retrievals(task: Task, source: Source) -> Samples:
    """The best results for evenly spaced queries. Every host must call it."""
    by_text = _rank(task.texts, task.images, task.matches[:, ::-1])
    by_image = _rank(task.images, task.texts, task.matches)
    shown = {*by_image, *(image for results in by_text.values() for image, *_ in results)}
    thumbnails = _thumbnails(source, {task.image_records[image] for image in shown})
    pictures = {image: thumbnails[task.image_records[image]] for image in shown}
    captions = dict(enumerate(task.captions))
    return Samples(_show(by_text, captions, pictures), _show(by_image, pictures, captions))


def _rank(queries: np.ndarray, candidates: np.ndarray, matches: np.ndarray) -> Ranking:
    ranking = {}
    for query in matches[np.linspace(0, len(matches) - 1, QUERIES, dtype=int), 0].tolist():
        similarities = candidates @ queries[query]
        right = np.isin(np.arange(len(candidates)), matches[matches[:, 0] == query, 1])
        best = np.lexsort((right, -similarities))[:RESULTS].tolist()  # a match loses its ties
        ranking[query] = [(row, float(similarities[row]), bool(right[row])) for row in best]
    # Hosts with different processors could round differently, and want different pictures.
    return dict(gather_json(list(ranking.items()))[0])


def _thumbnails(source: Source, wanted: set[int]) -> dict[int, str]:
    with failing_together():
        own = [
            (record.index, thumbnail_uri(record.read()))
            for record in own_records(source, max(wanted))
            if record.index in wanted
        ]
    return {index: uri for of_host in gather_json(own) for index, uri in of_host}


def _show(ranking: Ranking, queries: dict[int, str], candidates: dict[int, str]) -> list[Retrieval]:
    return [
        Retrieval(queries[query], [Result(candidates[hit[0]], *hit[1:]) for hit in results])
        for query, results in ranking.items()
    ]
