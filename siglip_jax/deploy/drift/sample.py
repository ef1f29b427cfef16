"""A bounded, uniform sample of a source's pairs, embedded."""

import dataclasses
import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from siglip_jax.data.batches import batch_records
from siglip_jax.data.division import Division
from siglip_jax.data.records import IndexedSource, Record, Source, content_id
from siglip_jax.data.scan import name_id
from siglip_jax.data.skips import SkipLog
from siglip_jax.errors import UserError, require
from siglip_jax.inference import Model

MIN_PAIRS, MAX_PAIRS = 50, 20_000
BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Sample:
    """Distinct pictures, each with one of its captions."""

    images: np.ndarray  # float32 [n, d], unit length
    texts: np.ndarray  # float32 [n, d], unit length
    caption_ids: np.ndarray  # uint64 [n]: equal for the same caption, or the same class

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    def __add__(self, other: Self) -> Self:
        both = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, both))

    def cosines(self) -> np.ndarray:
        """Of each picture with its own caption."""
        return np.vecdot(self.images, self.texts)


@dataclasses.dataclass(frozen=True)
class SampledSource:
    name: str
    sample: Sample
    pairs: Sequence[tuple[str, str]]  # for each row, its record's name and its caption
    repeats: int  # records left out since their picture was in the sample already
    skipped: SkipLog
    trained_on: int = 0  # records left out since the model has trained on their picture


def sample_source(
    model: Model,
    source: Source,
    limit: int,
    advance: Callable[[int], object] | None = None,
    division: Division | None = None,
) -> SampledSource:
    """Embeds at most `limit` records. `advance` is told how many more are done.

    A picture counts once, since its copies and its further captions are no further evidence.
    Pictures that the run with this `division` has trained on are left out.
    """
    skipped, vectors = SkipLog(), []
    candidates: dict[int, list[tuple[str, str, str]]] = {}  # picture: (name, caption, what matches)
    has_seen, usable, trained_on = (division or Division()).has_seen, 0, 0
    for batch in batch_records(_choose(source, limit), model.spec.image, BATCH_SIZE, skipped):
        new = []
        for row, (record, image_id) in enumerate(
            zip(batch.records, batch.image_ids.tolist(), strict=True)
        ):
            if has_seen(image_id, name_id(record.name)):
                trained_on += 1
                continue
            usable += 1
            new += [] if image_id in candidates else [row]
            candidates.setdefault(image_id, []).extend(
                (record.name, text, text if record.label is None else record.texts[0])
                for text in record.texts
            )
        if new:
            vectors.append(model.embed_pixels(batch.pixels[new]))
        if advance:
            advance(len(batch.records))
    if trained_on and len(candidates) < MIN_PAIRS:
        raise trained_on_too_many(source.name)
    if not candidates:
        raise skipped.nothing_usable(source.name)
    require(
        len(candidates) >= MIN_PAIRS,
        f"{source.name} gives too few pairs to tell drift from chance: {len(candidates)} with "
        f"distinct pictures, and it takes {MIN_PAIRS}",
    )
    names, captions, keys = zip(*map(random.Random(0).choice, candidates.values()), strict=True)
    distinct = {caption: row for row, caption in enumerate(dict.fromkeys(captions))}
    sample = Sample(
        np.concatenate(vectors),
        model.embed_texts(list(distinct))[[distinct[caption] for caption in captions]],
        np.array([content_id(key.encode(errors="replace")) for key in keys], np.uint64),
    )
    require(
        np.isfinite(sample.cosines()).all(),
        "the model gives NaN embeddings; its weights are damaged",
    )
    pairs = list(zip(names, captions, strict=True))
    return SampledSource(source.name, sample, pairs, usable - len(candidates), skipped, trained_on)


def trained_on_too_many(source: str) -> UserError:
    return UserError(
        f"the model has trained on {source}, and beside those pairs any others would look like "
        f"drift: give {MIN_PAIRS} or more that it has not trained on, such as a test split"
    )


def _choose(source: Source, limit: int) -> Iterator[Record]:
    if isinstance(source, IndexedSource):
        return source.sample(limit)
    # A stream's own `sample` is its head, which in sorted shards is one kind of pair.
    rng = random.Random(0)
    return iter(heapq.nsmallest(limit, source.records(), key=lambda _: rng.random()))
