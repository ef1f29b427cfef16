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
from siglip_jax.deploy.index import Index, Item, Kind
from siglip_jax.deploy.looking import Look, digest_of, look_at
from siglip_jax.deploy.removals import check_removals, items_within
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


class Skip(NamedTuple):
    name: str
    reason: str
    is_unread: bool = True  # rather than read, and found to hold nothing


Outcomes = dict[int, list[Item | Skip]]  # for each record, by its place in the source


def update_index(
    index: Index,
    model: Model,
    contents: Contents,
    progress: Progress = lambda *_: nullcontext(int),
    *,
    replace: bool = False,
) -> Update:
    """Unless it may `replace` them, it refuses to drop many items, or to change the source."""
    known = index.digests()
    outcomes: Outcomes = {}
    known_before, decode = len(known), functools.partial(look_at, spec=model.spec.image)
    records: Iterable[tuple[int, Record]] = enumerate(contents.records())
    count = contents.size
    if known:  # Hashing is quick, and shows what would be lost before anything is written.
        with progress("Comparing", count) as advance:
            for batch in _batches(contents.kind, records, look_at, advance):
                outcomes |= _without_pixels(batch)
        if not replace:
            found, kept, _ = _gather(index, contents, outcomes)
            check_removals(index, contents, found, kept)
        new = {place for place, results in outcomes.items() if _has_new(results, known)}
        again = itertools.islice(enumerate(contents.records()), max(new, default=-1) + 1)
        records, count = ((place, record) for place, record in again if place in new), len(new)
    else:
        index.note_source(contents.origin)
    with progress("Embedding", count) as advance:
        for batch in _batches(contents.kind, records, decode, advance):
            known |= _embed_new(index, model, itertools.chain(*batch.values()), known)
            outcomes |= _without_pixels(batch)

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


def _has_new(results: list[Item | Skip], known: Container[bytes]) -> bool:
    return any(isinstance(result, Item) and result.digest not in known for result in results)


def _batches(
    kind: Kind,
    records: Iterable[tuple[int, Record]],
    look: Callable[[Record], Look],
    advance: Callable[[int], object],
) -> Iterator[dict[int, list[Found | Skip]]]:
    """What is found in each record: its texts, or what `look` makes of its picture."""
    results = ((place, _texts(record)) for place, record in records)
    if kind == "images":
        numbered, again = itertools.tee(records)
        looks = map_records(look, (record for _, record in again), BATCH_SIZE)
        pairs = zip(looks, numbered, strict=True)
        results = ((place, _picture(*looked)) for looked, (place, _) in pairs)
    while batch := dict(itertools.islice(results, BATCH_SIZE)):
        yield batch
        advance(len(batch))


def _without_pixels(batch: dict[int, list[Found | Skip]]) -> Outcomes:
    return {
        place: [result.item if isinstance(result, Found) else result for result in results]
        for place, results in batch.items()
    }


def _texts(record: Record) -> list[Found | Skip]:
    if record.texts:
        return [Found(Item(record.name, text, digest_of(text.encode()))) for text in record.texts]
    if isinstance(record.image, BadImage):
        return [Skip(record.name, record.image.reason)]
    return [Skip(record.name, record.why_no_text, is_unread=False)]


def _picture(record: Record, look: Look) -> list[Found | Skip]:
    if look.fault:
        return [Skip(record.name, look.fault)]
    item = Item(record.name, next(iter(record.texts), None), look.digest)
    return [Found(item, look.pixels, look.thumbnail)]


def _embed_new(
    index: Index, model: Model, results: Iterable[Found | Skip], known: Container[bytes]
) -> set[bytes]:
    """Stores the vectors that are not `known`, and returns their digests."""
    found = (result for result in results if isinstance(result, Found))
    new = {one.item.digest: one for one in found if one.item.digest not in known}
    if not new:
        return set()
    items, pixels, thumbnails = zip(*new.values(), strict=True)
    if index.header.kind == "texts":
        vectors = model.embed_texts([item.text for item in items])
    else:
        vectors = model.embed_pixels(np.stack(pixels))
    if not np.isfinite(vectors).all():
        raise UserError(f"{index.header.model} gives NaN embeddings; its weights are damaged")
    index.add_vectors(list(new), vectors, thumbnails)
    return set(new)
