"""Bring an index up to date with its source, embedding only what it has not seen."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from siglip_jax.data.batches import map_records
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import Record
from siglip_jax.data.skips import SkipLog
from siglip_jax.deploy.contents import Contents
from siglip_jax.deploy.index import Index, Item
from siglip_jax.deploy.looking import Look, digest_of, look_at
from siglip_jax.deploy.removals import items_within, refuse_surprises
from siglip_jax.errors import UserError
from siglip_jax.inference import Model

BATCH_SIZE = 256  # records; a kill loses no more work than this

# Given what is being done and to how many records, a function to tell of each batch.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], object]]]


@dataclasses.dataclass(frozen=True)
class Update:
    items: int
    embedded: int  # vectors computed by this run
    removed: int  # vectors of what has changed or gone
    kept: int  # items that could not be read this time, and stay as they were
    skipped: SkipLog


class Found(NamedTuple):
    item: Item
    pixels: np.ndarray | None = None  # of a picture that is to be embedded
    thumbnail: bytes | None = None


class Unusable(NamedTuple):
    name: str
    reason: str
    is_unread: bool = True  # rather than read, and found to hold nothing


Outcomes = dict[int, list[Item | Unusable]]  # for each record, by its place in the source


def update_index(
    index: Index,
    model: Model,
    contents: Contents,
    progress: Progress = lambda *_: nullcontext(int),
    *,
    replace: bool = False,
) -> Update:
    """Unless it may `replace` them, it refuses to drop many items, or to change the source."""
    known, outcomes = index.digests(), {}
    known_before = len(known)
    records: Iterable[tuple[int, Record]] = enumerate(contents.records())
    count = contents.size
    if known:  # Hashing is quick, and shows what would be lost before anything is written.
        with progress("Comparing", count) as advance:
            outcomes = _survey(contents, records, advance)
        if not replace:
            found, kept, _ = _gather(index, contents, outcomes)
            refuse_surprises(index, contents, found, kept)
        new = {place for place, results in outcomes.items() if _has_new(results, known)}
        again = itertools.islice(enumerate(contents.records()), max(new, default=-1) + 1)
        records, count = ((place, record) for place, record in again if place in new), len(new)
    else:
        index.note_source(contents.origin)
    with progress("Embedding", count) as advance:
        outcomes |= _embed_new(index, model, records, known, advance)

    found, kept, skipped = _gather(index, contents, outcomes)
    if not found:
        raise UserError(
            f"{contents.name} has nothing to embed: {skipped.summary() or 'it is empty'}"
        )
    # What an interrupted run embedded has no name yet, and may lie in a place that is away.
    removed = index.replace_items(
        found + kept, contents.origin, keep_unlisted=bool(contents.unreadable)
    )
    return Update(len(found) + len(kept), len(known) - known_before, removed, len(kept), skipped)


def _survey(
    contents: Contents, records: Iterable[tuple[int, Record]], advance: Callable[[int], object]
) -> Outcomes:
    outcomes: Outcomes = {}
    for batch in _batches(records, None if contents.kind == "texts" else look_at):
        outcomes |= _without_pixels(batch)
        advance(len(batch))
    return outcomes


def _embed_new(
    index: Index,
    model: Model,
    records: Iterable[tuple[int, Record]],
    known: set[bytes],
    advance: Callable[[int], object],
) -> Outcomes:
    outcomes: Outcomes = {}
    decoded = functools.partial(look_at, spec=model.spec.image)
    for batch in _batches(records, None if index.header.kind == "texts" else decoded):
        new = {
            found.item.digest: found
            for found in itertools.chain(*batch.values())
            if isinstance(found, Found) and found.item.digest not in known
        }
        if new:
            _embed(index, model, list(new.values()))
            known.update(new)
        outcomes |= _without_pixels(batch)
        advance(len(batch))
    return outcomes


def _gather(
    index: Index, contents: Contents, outcomes: Outcomes
) -> tuple[list[Item], list[Item], SkipLog]:
    """The items that were found, the index's items that could not be read, and the skips."""

    def key(item: Item) -> str | None:
        """A text is listed once; a picture once under each of its names."""
        return item.text if contents.kind == "texts" else item.name

    found: dict[str | None, Item] = {}
    unread, skipped = set(contents.unreadable), SkipLog()
    for result in itertools.chain.from_iterable(outcomes.values()):
        if isinstance(result, Item):
            found.setdefault(key(result), result)
            continue
        skipped.add(result.name, result.reason)
        if result.is_unread:
            unread.add(result.name)
    kept = items_within(unread, (item for item in index.items() if key(item) not in found))
    return list(found.values()), kept, skipped


def _has_new(results: list[Item | Unusable], known: Container[bytes]) -> bool:
    return any(isinstance(result, Item) and result.digest not in known for result in results)


def _batches(
    records: Iterable[tuple[int, Record]], look: Callable[[Record], Look] | None
) -> Iterator[dict[int, list[Found | Unusable]]]:
    """What is found in each record: by a `look` at its picture, or else its texts."""
    results = ((place, _texts(record)) for place, record in records)
    if look:
        numbered, again = itertools.tee(records)
        looks = map_records(look, (record for _, record in again), BATCH_SIZE)
        pairs = zip(looks, numbered, strict=True)
        results = ((place, _picture(*looked)) for looked, (place, _) in pairs)
    while batch := dict(itertools.islice(results, BATCH_SIZE)):
        yield batch


def _without_pixels(batch: dict[int, list[Found | Unusable]]) -> Outcomes:
    return {
        place: [result.item if isinstance(result, Found) else result for result in results]
        for place, results in batch.items()
    }


def _texts(record: Record) -> list[Found | Unusable]:
    if record.texts:
        return [Found(Item(record.name, text, digest_of(text.encode()))) for text in record.texts]
    if isinstance(record.image, BadImage):
        return [Unusable(record.name, record.image.reason)]
    return [Unusable(record.name, record.why_no_text, is_unread=False)]


def _picture(record: Record, look: Look) -> list[Found | Unusable]:
    if look.fault:
        return [Unusable(record.name, look.fault)]
    item = Item(record.name, next(iter(record.texts), None), look.digest)
    return [Found(item, look.pixels, look.thumbnail)]


def _embed(index: Index, model: Model, new: list[Found]) -> None:
    items, pixels, thumbnails = zip(*new, strict=True)
    if index.header.kind == "texts":
        vectors = model.embed_texts([item.text for item in items])
    else:
        vectors = model.embed_pixels(np.stack(pixels))
    if not np.isfinite(vectors).all():
        raise UserError(f"{index.header.model} gives NaN embeddings; its weights are damaged")
    index.add_vectors([item.digest for item in items], vectors, thumbnails)
