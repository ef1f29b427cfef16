"""From this host's share of the data to global batches on the devices."""

import contextlib
import logging
import time
from typing import Any

import jax
import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.pipeline import TrainBatch, training_batches
from siglip_jax.data.records import IndexedSource, Source
from siglip_jax.errors import UserError
from siglip_jax.losses import wide_ids
from siglip_jax.sharding import failing_together, gather_json, row_sharding
from siglip_jax.train.feed.batch import Batch, with_shared_captions
from siglip_jax.train.feed.image_cache import ImageCache
from siglip_jax.train.feed.input_watch import InputWatch
from siglip_jax.train.plan import Plan
from siglip_jax.train.teacher import TeacherModel

MAX_NAMED_SKIPS = 20

logger = logging.getLogger(__name__)


class BadData(UserError):
    """The training pairs cannot be used as they are."""


class Feed(contextlib.AbstractContextManager):
    """Every host must make the same calls."""

    def __init__(
        self, plan: Plan, spec: ModelSpec, source: Source, step: int, positions: list[Any] | None
    ):
        self.cache: ImageCache | None = None
        self.seconds_waited = 0.0
        self._plan, self._spec, self._source = plan, spec, source
        self._position: Any = None
        self._named: set[str] = set()
        self._watch = InputWatch()
        with failing_together():
            self._teacher = TeacherModel(plan) if plan.config.loss.distils else None
            self._offsets = _class_offsets(source) if plan.config.loss.class_bias else None
        self._open(plan.config.batch_size_at(step), positions)

    def positions(self) -> list[Any]:
        """Where each host stands: after the last batch given out, whatever is prefetched."""
        return gather_json(self._position)

    def next(self, step: int) -> Batch:
        """The batch that follows `step` finished steps."""
        if (size := self._plan.config.batch_size_at(step)) != self._size:
            self.__exit__()
            self._open(size, self.positions())
        start = time.perf_counter()
        try:
            local, *for_teacher = map(next, self._streams)
        except UserError as error:
            raise BadData(str(error)) from None
        self.seconds_waited += (end := time.perf_counter()) - start
        self._watch.note(start, end, len(local.valid))
        self._position = local.position
        self._name_skipped(local)
        batch = self._on_devices(local)
        if self._teacher:
            batch = batch._replace(teacher=self._teacher(self._on_devices(*for_teacher)))
        return batch

    def __exit__(self, *_: Any) -> None:
        for stream in self._streams:
            stream.close()

    def _open(self, size: int, positions: list[Any] | None) -> None:
        """The teacher's stream draws the same pairs and crops, and prepares them in its own way."""
        config, self._size = self._plan.config, size
        wanted = [(self._spec, not self._plan.cached_images)]
        wanted += [(self._teacher.spec, True)] if self._teacher else []
        with failing_together():
            self._streams = [
                training_batches(
                    self._source,
                    config.data,
                    spec.image,
                    spec.tokenizer,
                    batch_size=size,
                    seed=config.seed,
                    host=jax.process_index(),
                    hosts=jax.process_count(),
                    positions=positions,
                    decode=decode,
                    screen=self._without_uncached,
                )
                for spec, decode in wanted
            ]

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
        rows = with_shared_captions(self._plan, rows)
        return jax.make_array_from_process_local_data(row_sharding(self._plan.mesh), rows)

    def _name_skipped(self, batch: TrainBatch) -> None:
        for name, reason in batch.skipped:
            if name not in self._named and len(self._named) < MAX_NAMED_SKIPS:
                self._named.add(name)
                logger.warning("Left out %r: %s", name, reason)


def _class_offsets(source: Source) -> np.ndarray:
    """For each class, how far the log-odds that its caption matches are from the batch's prior."""
    if not (isinstance(source, IndexedSource) and source.class_names):
        raise UserError("loss.class_bias needs a single source with class labels and random access")
    counts = np.bincount(source.labels[source.labels >= 0], minlength=len(source.class_names))
    shares = (counts / counts.sum()).clip(1e-9, 1 - 1e-9)
    prior = (shares**2).sum()
    return np.log(shares / (1 - shares) * (1 - prior) / prior).astype(np.float32)
