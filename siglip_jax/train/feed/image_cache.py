"""A locked image tower's embeddings, computed once and kept in the run folder."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from siglip_jax.checkpoints.files import parsing
from siglip_jax.data.batches import batch_records, load_all
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.records import Record, Source
from siglip_jax.evaluation.embeddings import Embedder, embed_source
from siglip_jax.sharding import failing_together, gather_arrays, gather_json
from siglip_jax.storage import Path
from siglip_jax.storage.writing import replace_file
from siglip_jax.train.cluster import on_lead_host
from siglip_jax.train.config.schema import TrainConfig

MAX_BYTES = 4 << 30  # Every host holds the whole cache. A larger source is embedded as it is read.
PROBE = 20_000  # records that a launch reads to see whether pictures have changed

logger = logging.getLogger(__name__)


def may_cache(config: TrainConfig, width: int, pictures: int | None) -> bool:
    """`pictures` is None if their number is unknown."""
    augmented = config.data.crop < 1 or config.data.flip
    fits = pictures is not None and 4 * width * pictures <= MAX_BYTES
    return config.lock_image and config.cache_images and fits and not augmented


class ImageCache(NamedTuple):
    ids: np.ndarray  # [n], ascending hashes of the pictures' files
    embeddings: np.ndarray  # [n, d]

    @classmethod
    def load(cls, path: Path) -> "ImageCache":
        with parsing(path):
            return cls(**safetensors.numpy.load(path.read_bytes()))

    def save(self, path: Path) -> None:
        replace_file(path, safetensors.numpy.save(self._asdict()))

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return self.ids[self._rows(ids)] == ids

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """The embeddings, and an arbitrary one for an id that it does not hold."""
        return self.embeddings[self._rows(ids)]

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)


def current_cache(path: Path, model: Embedder, train: Source, *, mended: bool) -> ImageCache:
    """The cache at `path`, made or brought up to date. Every host must call it."""
    if not gather_json(path.exists())[0]:
        logger.info("Embedding each picture once with the locked image tower")
        cache = _embedded(model, train)
    else:
        with failing_together():
            stored = ImageCache.load(path)
            uncached = _Uncached(train, stored)
            is_stale = any(batch_records(uncached.sample(PROBE), ImageSpec(1), batch_size=1))
        if not any(gather_json(is_stale or mended)):
            return stored
        logger.info("Embedding the pictures that are new or have changed")
        new = _embedded(model, uncached)
        kept = np.isin(stored.ids, np.concatenate(gather_arrays(np.array(uncached.met, np.uint64))))
        ids = np.concatenate([stored.ids[kept], new.ids])
        order = np.argsort(ids)
        cache = ImageCache(ids[order], np.vstack([stored.embeddings[kept], new.embeddings])[order])
    on_lead_host(cache.save, path)
    return cache


def _embedded(model: Embedder, source: Source) -> ImageCache:
    embedded = embed_source(model, source)
    if embedded.skipped.count:
        logger.warning("Left out %s", embedded.skipped.summary())
    return ImageCache(embedded.image_ids, embedded.images)


class _Uncached(Source):
    """The records whose pictures a cache lacks. `met` gathers the ids of all that were read."""

    def __init__(self, whole: Source, cache: ImageCache):
        super().__init__(whole.name, whole.options)
        self.whole, self.known = whole, whole.withheld.union(cache.ids.tolist())
        self.met: list[int] = []

    def records(self, host: int = 0, hosts: int = 1) -> Iterator[Record]:
        return self._lacking(self.whole.records(host, hosts))

    def sample(self, limit: int) -> Iterator[Record]:
        return self._lacking(self.whole.sample(limit))

    def _lacking(self, records: Iterator[Record]) -> Iterator[Record]:
        for record, loaded in load_all(records, None):
            self.met.append(loaded.image_id)
            if not loaded.fault and loaded.image_id not in self.known:
                yield record
