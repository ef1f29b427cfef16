"""Embed across all hosts: each does its part, and all end with the whole result."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.batches import batch_records
from siglip_jax.data.records import Record, Source
from siglip_jax.data.scan import name_id
from siglip_jax.data.skips import SkipLog
from siglip_jax.sharding import failing_together, gather_arrays, gather_json, in_step

BATCH_SIZE = 256

Advance = Callable[[int], object]  # told how many more records this host has done


class Embedder(Protocol):
    """A `Model`, or towers that span the hosts. All hosts call it in step, some with no rows."""

    spec: ModelSpec

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray: ...

    def embed_texts(self, texts: Sequence[str], *, prompts: bool = False) -> np.ndarray: ...


class Entry(NamedTuple):
    """A usable record, with an id in place of its picture."""

    record: int  # its `Record.index`
    image_id: int
    name_id: int
    texts: Sequence[str]  # none where there is a label
    label: int | None


@dataclasses.dataclass(frozen=True)
class EmbeddedSource:
    image_ids: np.ndarray  # uint64 [n], ascending: one for each distinct picture
    images: np.ndarray  # float32 [n, d], unit length
    entries: list[Entry]  # in source order
    skipped: SkipLog  # of all hosts

    def image_rows(self) -> np.ndarray:
        """For each entry, its row of `images`."""
        ids = np.array([entry.image_id for entry in self.entries], np.uint64)
        return np.searchsorted(self.image_ids, ids)


def embed_source(
    model: Embedder, source: Source, *, limit: int | None = None, advance: Advance | None = None
) -> EmbeddedSource:
    """Embed the pictures of the first `limit` records, a repeated one only once on each host."""
    skipped = SkipLog()
    last_index = _last_index(source, limit)
    entries, vectors = _embed_own(model, source, last_index, skipped, advance)
    own = np.vstack([_embed_nothing(model), *vectors.values()])
    all_ids = _from_all_hosts(np.array(list(vectors), np.uint64))
    image_ids, first = np.unique(all_ids, return_index=True)
    return EmbeddedSource(
        image_ids,
        _from_all_hosts(own)[first],
        sorted(Entry(*entry) for part in gather_json(entries) for entry in part),
        _skipped_on_all_hosts(skipped),
    )


def embed_texts(model: Embedder, texts: Sequence[str], *, prompts: bool = False) -> np.ndarray:
    """Unit embeddings [M, d] of `texts`, which must be the same on every host."""
    host, hosts = jax.process_index(), jax.process_count()
    own = texts[len(texts) * host // hosts : len(texts) * (host + 1) // hosts]
    return _from_all_hosts(model.embed_texts(own, prompts=prompts))


def own_records(source: Source, last_index: float) -> Iterator[Record]:
    """This host's records, up to the one with `last_index`."""
    records = source.records(jax.process_index(), jax.process_count())
    yield from itertools.takewhile(lambda record: record.index <= last_index, records)


def _embed_own(
    model: Embedder, source: Source, last_index: float, skipped: SkipLog, advance: Advance | None
) -> tuple[list[Entry], dict[int, np.ndarray]]:
    """This host's usable records, and the embedding of each image id among them."""
    entries: list[Entry] = []
    vectors: dict[int, np.ndarray] = {}
    records = own_records(source, last_index)
    batches = batch_records(
        records, model.spec.image, BATCH_SIZE, skipped, withheld=source.withheld
    )
    for batch in in_step(batches):
        if batch is None:
            _embed_nothing(model)
            continue
        ids = batch.image_ids.tolist()
        new = {image_id: row for row, image_id in enumerate(ids) if image_id not in vectors}
        vectors.update(zip(new, model.embed_pixels(batch.pixels[list(new.values())]), strict=True))
        entries += [
            Entry(
                r.index, image_id, name_id(r.name), () if source.class_names else r.texts, r.label
            )
            for r, image_id in zip(batch.records, ids, strict=True)
        ]
        if advance:
            advance(len(ids))
    return entries, vectors


def _embed_nothing(model: Embedder) -> np.ndarray:
    side = model.spec.image.size
    return model.embed_pixels(np.zeros((0, side, side, 3), np.uint8))


def _last_index(source: Source, limit: int | None) -> float:
    """Where the first `limit` records end, however they fall among the hosts."""
    if limit is None:
        return np.inf
    with failing_together():
        own = [record.index for record in itertools.islice(own_records(source, np.inf), limit)]
    return max(sorted(itertools.chain(*gather_json(own)))[:limit], default=-1)


def _from_all_hosts(rows: np.ndarray) -> np.ndarray:
    return np.concatenate(gather_arrays(rows))


def _skipped_on_all_hosts(own: SkipLog) -> SkipLog:
    merged = SkipLog()
    for reasons, entries in gather_json([own.reasons, own.entries]):
        merged.reasons.update(reasons)
        merged.entries += map(tuple, entries)
    return merged
