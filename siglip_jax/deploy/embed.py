"""Bring an index up to date with its source, embedding only what it has not seen."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import xxhash

from siglip_jax.data.batches import core_count
from siglip_jax.data.images import BadImage, ImageSpec, load_image, load_pixels
from siglip_jax.data.records import Record
from siglip_jax.data.skips import SkipLog
from siglip_jax.deploy.contents import Contents
from siglip_jax.deploy.index import Index, Item
from siglip_jax.errors import UserError
from siglip_jax.inference import Model

BATCH_SIZE = 256  # records; a kill loses no more work than this
THUMBNAIL_SIDE = 160


@dataclasses.dataclass(frozen=True)
class Update:
    items: int
    embedded: int  # vectors computed by this run
    removed: int  # vectors of what has changed or gone
    skipped: SkipLog


class Found(NamedTuple):
    item: Item
    pixels: np.ndarray | None = None  # of a picture that has no vector yet
    thumbnail: bytes | None = None


class Unusable(NamedTuple):
    name: str
    reason: str


def update_index(
    index: Index, model: Model, contents: Contents, advance: Callable[[int], object] | None = None
) -> Update:
    """`advance` is told how many more records are done."""
    known = index.digests()
    known_before = len(known)
    items: dict[object, Item] = {}
    skipped = SkipLog()
    of_texts = contents.kind == "texts"
    look_at = _texts if of_texts else functools.partial(_picture, model.spec.image, known)
    with ThreadPoolExecutor(core_count()) as pool:
        for records in _batches(contents.records):
            new = {}
            for found in itertools.chain(*pool.map(look_at, records)):
                if isinstance(found, Unusable):
                    skipped.add(*found)
                    continue
                # A text is listed once; a picture once under each of its names.
                items.setdefault(found.item.text if of_texts else found.item.name, found.item)
                if found.item.digest not in known:
                    new[found.item.digest] = found
            if new:
                _embed(index, model, list(new.values()))
                known.update(new)
            if advance:
                advance(len(records))
    if not items:
        raise UserError(
            f"{contents.name} has nothing to embed: {skipped.summary() or 'it is empty'}"
        )
    return Update(
        len(items), len(known) - known_before, index.replace_items(items.values()), skipped
    )


def _batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    return iter(lambda: list(itertools.islice(records, BATCH_SIZE)), [])


def _texts(record: Record) -> list[Found | Unusable]:
    if not record.texts:
        return [Unusable(record.name, record.why_no_text)]
    return [Found(Item(record.name, text, _digest(text.encode()))) for text in record.texts]


def _picture(spec: ImageSpec, known: Container[bytes], record: Record) -> list[Found | Unusable]:
    try:
        encoded = record.read()
        item = Item(record.name, next(iter(record.texts), None), _digest(encoded))
        if item.digest in known:
            return [Found(item)]
        picture = load_image(encoded)
    except BadImage as error:
        return [Unusable(record.name, error.reason)]
    pixels, thumbnail = load_pixels(picture, spec), io.BytesIO()
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.save(thumbnail, "JPEG")
    return [Found(item, pixels, thumbnail.getvalue())]


def _digest(content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content)


def _embed(index: Index, model: Model, new: list[Found]) -> None:
    items, pixels, thumbnails = zip(*new, strict=True)
    if index.header.kind == "texts":
        vectors = model.embed_texts([item.text for item in items])
    else:
        vectors = model.embed_pixels(np.stack(pixels))
    if not np.isfinite(vectors).all():
        raise UserError(f"{index.header.model} gives NaN embeddings; its weights are damaged")
    index.add_vectors([item.digest for item in items], vectors, thumbnails)
