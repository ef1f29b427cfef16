"""From this host's share of the data to global batches on the devices."""

import contextlib
import logging
import time
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.pipeline import TrainBatch, training_batches
from siglip_jax.data.sources import Source
from siglip_jax.losses import wide_ids
from siglip_jax.sharding import gather_json, row_sharding
from siglip_jax.train.cluster import failing_together
from siglip_jax.train.image_cache import ImageCache
from siglip_jax.train.objective import Batch
from siglip_jax.train.plan import Plan

MAX_NAMED_SKIPS = 20

logger = logging.getLogger(__name__)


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
        self._open(plan.config.batch_size_at(step), positions)

    def positions(self) -> list[Any]:
        """Where each host stands: after the last batch given out, whatever is prefetched."""
        return gather_json(self._position)

    def next(self, step: int) -> Batch:
        """The batch that follows `step` finished steps."""
        if (size := self._plan.config.batch_size_at(step)) != self._size:
            self._batches.close()
            self._open(size, self.positions())
        start = time.perf_counter()
        local = next(self._batches)
        self.seconds_waited += time.perf_counter() - start
        self._position = local.position
        self._name_skipped(local)
        images, valid = local.pixels, local.valid
        if self.cache:
            images, found = self.cache.look_up(local.image_ids)
            valid = valid & found
        ids = wide_ids(np.stack([local.image_ids, local.text_ids], axis=1))
        index = jax.process_index() * len(valid) + np.arange(len(valid), dtype=np.int32)
        rows = Batch(images, local.tokens, ids, valid, index)
        return jax.make_array_from_process_local_data(row_sharding(self._plan.mesh), rows)

    def __exit__(self, *_: Any) -> None:
        self._batches.close()

    def _open(self, size: int, positions: list[Any] | None) -> None:
        self._size = size
        with failing_together():
            self._batches: Generator[TrainBatch, None, None] = training_batches(
                self._source,
                self._plan.config.data,
                self._spec.image,
                self._spec.tokenizer,
                batch_size=size,
                seed=self._plan.config.seed,
                host=jax.process_index(),
                hosts=jax.process_count(),
                positions=positions,
                decode=not self._plan.cached_images,
            )

    def _name_skipped(self, batch: TrainBatch) -> None:
        for name, reason in batch.skipped:
            if name not in self._named and len(self._named) < MAX_NAMED_SKIPS:
                self._named.add(name)
                logger.warning("Left out %r: %s", name, reason)
