"""From this host's rows to global batches on the devices."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from siglip_jax.data.arrays import Ready
from siglip_jax.data.pipeline import TrainBatch, training_batches
from siglip_jax.data.records import IndexedSource, Source
from siglip_jax.errors import UserError, require
from siglip_jax.losses import wide_ids
from siglip_jax.sharding import failing_together, gather_json, row_sharding
from siglip_jax.train.feed.batch import Batch, with_shared_captions
from siglip_jax.train.feed.image_cache import ImageCache
from siglip_jax.train.feed.input_watch import InputWatch
from siglip_jax.train.plan import Plan

MAX_NAMED_SKIPS = 20
NO_ID = 2**64 - 1  # which no picture and no caption has

logger = logging.getLogger(__name__)


class BadData(UserError):
    """The training pairs cannot be used as they are."""


class Feed(contextlib.AbstractContextManager):
    """Every host must make the same calls."""

    def __init__(self, plan: Plan, spec: Any, source: Source, positions: list[Any] | None):
        """`spec` says how to prepare pictures and strings."""
        self.cache: ImageCache | None = None
        self.seconds_waited = 0.0
        self._plan, self._source, self._positions = plan, source, positions
        self._specs, self._size = [spec], 0
        self._streams: list[Generator[TrainBatch, None, None]] = []
        self._latest: list[TrainBatch] = []  # one from each stream
        self._named: set[str] = set()
        self._watch = InputWatch()
        with failing_together():
            self._offsets = _class_offsets(source) if plan.config.loss.class_bias else None
            extras = {name: term.prepare(plan, self) for name, term in plan.objective.terms.items()}
        self._extras = {name: make for name, make in extras.items() if make}

    def add_stream(self, spec: Any) -> Callable[[], Batch]:
        """For a term that is being prepared: gives each batch as `spec` would preprocess it."""
        require(not isinstance(self._source, Ready), "a teacher needs pictures and strings")
        self._specs.append(spec)
        number = len(self._specs) - 1
        return lambda: self._on_devices(self._latest[number])

    def open(self, step: int) -> None:
        """Starts reading ahead, for the steps after `step`. All streams draw the same crops."""
        if (size := self._plan.config.batch_size_at(step)) == self._size:
            return
        self.__exit__()
        positions, self._size = self.positions() if self._latest else self._positions, size
        with failing_together():
            self._streams = [self._stream(n, positions) for n in range(len(self._specs))]

    def positions(self) -> list[Any]:
        """Where each host stands: after the last batch given out, whatever is prefetched."""
        return gather_json(self._latest[0].position)

    def next(self, step: int) -> Batch:
        """The batch that follows `step` finished steps."""
        self.open(step)
        start = time.perf_counter()
        try:
            local, *_ = self._latest = list(map(next, self._streams))
        except UserError as error:
            raise BadData(str(error)) from None
        self.seconds_waited += (end := time.perf_counter()) - start
        self._watch.note(start, end, len(local.valid))
        self._name_skipped(local)
        batch = self._on_devices(local)
        return batch._replace(extras={name: make(batch) for name, make in self._extras.items()})

    def __exit__(self, *_: Any) -> None:
        for stream in self._streams:
            stream.close()

    def _stream(
        self, number: int, positions: list[Any] | None
    ) -> Generator[TrainBatch, None, None]:
        config, spec = self._plan.config, self._specs[number]
        host, hosts = jax.process_index(), jax.process_count()
        if isinstance(self._source, Ready):
            return self._source.batches(self._size, config.seed, host, hosts, positions)
        return training_batches(
            self._source,
            config.data,
            spec.image,
            spec.tokenizer,
            batch_size=self._size,
            seed=config.seed,
            host=host,
            hosts=hosts,
            positions=positions,
            decode=number > 0 or not self._plan.cached_images,
            screen=self._without_uncached,
        )

    def _without_uncached(self, batch: TrainBatch) -> TrainBatch:
        if batch.pixels is not None or not self.cache:
            return batch
        missed = batch.valid & ~self.cache.holds(batch.image_ids)
        reason = "damaged image, or one that has changed since the launch"
        skipped = [(batch.names[row], reason) for row in np.flatnonzero(missed)]
        return batch._replace(valid=batch.valid & ~missed, skipped=batch.skipped + skipped)

    def _on_devices(self, local: TrainBatch) -> Batch:
        images, valid = local.pixels, local.valid
        if images is None and self.cache:
            images = self.cache.look_up(local.image_ids)
        ids = wide_ids(np.stack([local.image_ids, local.text_ids], axis=1))
        index = jax.process_index() * len(valid) + np.arange(len(valid), dtype=np.int32)
        offsets = None if self._offsets is None else self._offsets[local.labels]
        rows = Batch(images, local.tokens, ids, valid, index, offsets)
        if local.negatives:
            rows = _with_negatives(rows, local, self._plan.config.loss.match_repeats)
        rows = with_shared_captions(self._plan, rows)
        return jax.make_array_from_process_local_data(row_sharding(self._plan.mesh), rows)

    def _name_skipped(self, batch: TrainBatch) -> None:
        for name, reason in batch.skipped:
            if name not in self._named and len(self._named) < MAX_NAMED_SKIPS:
                self._named.add(name)
                logger.warning("Left out %r: %s", name, reason)


def _with_negatives(batch: Batch, local: TrainBatch, match_repeats: bool) -> Batch:
    """Each image's hard negatives follow its caption, and so stay on its device."""
    assert local.negatives
    tokens, caption_ids, valid = local.negatives
    ids = np.stack([local.image_ids, local.text_ids], axis=1)
    if not match_repeats:  # The losses need ids all the same, to find each image's own caption.
        ids = np.stack([batch.index.astype(np.uint64)] * 2, axis=1)
        caption_ids = np.full_like(caption_ids, NO_ID)
    negative_ids = np.stack([np.full_like(caption_ids, NO_ID), caption_ids], axis=2)

    def joined(own: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        return np.concatenate([own[:, None], negatives], axis=1).reshape(-1, *own.shape[1:])

    return batch._replace(
        tokens=joined(batch.tokens, tokens),
        ids=wide_ids(ids),
        text_ids=wide_ids(joined(ids, negative_ids)),
        text_valid=joined(batch.valid, valid & batch.valid[:, None]),
        offsets=None if batch.offsets is None else batch.offsets.repeat(1 + valid.shape[1]),
    )


def _class_offsets(source: Source) -> np.ndarray:
    """For each class, how far the log-odds that its caption matches are from the batch's prior."""
    if not (isinstance(source, IndexedSource) and source.class_names):
        raise UserError("loss.class_bias needs a single source with class labels and random access")
    counts = np.bincount(source.labels[source.labels >= 0], minlength=len(source.class_names))
    frequencies = (counts / counts.sum()).clip(1e-9, 1 - 1e-9)
    prior = (frequencies**2).sum()
    return np.log(frequencies / (1 - frequencies) * (1 - prior) / prior).astype(np.float32)
