"""One ordered pass over a source, with exact preprocessing."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np

from siglip_jax.data.images import BadImage, ImageSpec, load_pixels
from siglip_jax.data.records import Record, Source, content_id
from siglip_jax.data.skips import SkipLog
from siglip_jax.storage import is_remote
from siglip_jax.storage.background import in_background
from siglip_jax.workers.job import Job

T = TypeVar("T")

PROBE = 1000  # records searched for a usable pair
CHUNK = 16  # records for each call, so that handing them to a worker costs little


class ImageBatch(NamedTuple):
    records: list[Record]
    pixels: np.ndarray  # uint8 [n, size, size, 3]
    image_ids: np.ndarray  # uint64 [n]: hashes of the encoded pictures


class Loaded(NamedTuple):
    image_id: int = 0
    pixels: np.ndarray | None = None
    fault: str | None = None  # why the record cannot be used


Decoder = Callable[[bytes], np.ndarray]


def ordered_batches(
    source: Source,
    image_spec: ImageSpec,
    batch_size: int,
    *,
    host: int = 0,
    hosts: int = 1,
    skipped: SkipLog | None = None,
    captioned: bool = True,
) -> Iterator[ImageBatch]:
    """This host's usable records in source order. The others are logged in `skipped`.

    With `captioned=False`, a picture needs no caption to be usable.
    """
    records = source.records(host, hosts)
    return batch_records(
        records, image_spec, batch_size, skipped, captioned=captioned, withheld=source.withheld
    )


def batch_records(
    records: Iterable[Record],
    image_spec: ImageSpec,
    batch_size: int,
    skipped: SkipLog | None = None,
    *,
    captioned: bool = True,
    withheld: frozenset[int] = frozenset(),
) -> Iterator[ImageBatch]:
    """`ordered_batches` for any selection of records. Only the last batch can be short."""

    def usable() -> Iterator[tuple[Record, Loaded]]:
        decode = functools.partial(load_pixels, spec=image_spec)
        for record, loaded in load_all(records, decode, captioned, batch_size):
            if loaded.fault and skipped is not None:
                skipped.add(record.name, loaded.fault)
            if not loaded.fault and loaded.image_id not in withheld:
                yield record, loaded

    rows = usable()
    while batch := list(itertools.islice(rows, batch_size)):
        kept, loads = zip(*batch, strict=True)
        image_ids, pixels, _ = zip(*loads, strict=True)
        yield ImageBatch(list(kept), np.stack(pixels), np.array(image_ids, np.uint64))


def require_usable_pair(source: Source) -> None:
    """Fails quickly, and says what it found, if a sample of the source has no usable pair."""
    skipped = SkipLog(keep=1)
    for record in source.sample(PROBE):
        fault = load(record, lambda encoded: load_pixels(encoded, ImageSpec(1))).fault
        if not fault:
            return
        skipped.add(record.name, fault)
    raise skipped.nothing_usable(source.name)


def load(record: Record, decode: Decoder | None, captioned: bool = True) -> Loaded:
    """Reads, hashes and decodes a record's picture, or says why the record is unusable."""
    if captioned and not record.texts and not isinstance(record.image, BadImage):
        return Loaded(fault=record.why_no_text)
    try:
        encoded = record.read()
        return Loaded(content_id(encoded), decode(encoded) if decode else None)
    except BadImage as error:
        return Loaded(fault=error.reason)


def load_all(
    records: Iterable[Record], decode: Decoder | None, captioned: bool = True, ahead: int = 0
) -> Iterator[tuple[Record, Loaded]]:
    return map_records(functools.partial(load, decode=decode, captioned=captioned), records, ahead)


def map_records(
    function: Callable[[Record], T], records: Iterable[Record], ahead: int = 0
) -> Iterator[tuple[Record, T]]:
    """On all cores, in order, working at least `ahead` records ahead of the caller.

    Workers import the module of `function`, which should therefore not import JAX.
    """
    records = iter(records)
    pending: collections.deque[tuple[list[Record], Future[list[T]]]] = collections.deque()
    with Job(function) as job:
        while (chunk := list(itertools.islice(records, CHUNK))) or pending:
            if chunk:
                pending.append((chunk, job.submit(_map_chunk, chunk)))
            if not chunk or len(pending) > max(2 * job.width, ahead // CHUNK):
                done, results = pending.popleft()
                yield from zip(done, results.result(), strict=True)


def _map_chunk(function: Callable[[Record], T], chunk: list[Record]) -> list[T]:
    return list(map(function, start_downloads(chunk)))


def start_downloads(records: Iterable[Record]) -> list[Record]:
    """Pictures that are files in a bucket are asked for all at once."""
    return [
        dataclasses.replace(record, image=in_background(record.read).result)
        if isinstance(record.image, str) and is_remote(record.image)
        else record
        for record in records
    ]
