"""The endless, prefetched stream of training batches."""

import atexit
import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from grain.experimental import ThreadPrefetchDatasetIterator

from siglip_jax.data.config import DataConfig
from siglip_jax.data.counting import require_one_batch
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.loading import Loader, TrainBatch
from siglip_jax.data.mixture import parts_of
from siglip_jax.data.order.draws import Position
from siglip_jax.data.order.sampling import Sampler
from siglip_jax.data.records import Source
from siglip_jax.data.skips import SkipLog
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.errors import UserError
from siglip_jax.workers.arrays import SharedArrays, Slot
from siglip_jax.workers.job import Job

PREFETCH = 2  # batches in the queue, besides one that is being drawn
ROWS_A_CALL = range(16, 128)  # Fewer would cost the trainer time, and more would leave cores idle.
SKIP_WINDOW = range(1000, 20_000)  # the least and most records that a skip rate is taken over

_unclosed: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def training_batches(
    train: Source,
    config: DataConfig,
    image_spec: ImageSpec,
    tokenizer: Tokenizer,
    *,
    batch_size: int,
    seed: int,
    host: int = 0,
    hosts: int = 1,
    positions: Sequence[Position] | None = None,
    decode: bool = True,
    screen: Callable[[TrainBatch], TrainBatch] = lambda batch: batch,
) -> Generator[TrainBatch, None, None]:
    """This host's rows of every global batch, from the start or from every host's `position`.

    In sources with random access, the global sequence of examples, with their crops and captions,
    depends on the seed alone. No batch depends on the number of workers. An unusable record leaves
    a row of padding. Close the result.
    `screen` may find more of a batch's records unusable, and they count as the others do.
    """
    if batch_size < 1 or batch_size % hosts:
        raise UserError(f"batch_size {batch_size} is not a positive multiple of {hosts} hosts")
    require_one_batch(train, batch_size)
    spec = image_spec if decode else None
    with contextlib.ExitStack() as jobs:

        def start_job(target: Any, threads_only: bool = False) -> Job:
            return jobs.enter_context(Job(target, config.workers, threads_only=threads_only))

        sampler = Sampler(train, config, batch_size, seed, host, hosts, start_job)
        if positions:
            sampler.restore(positions)
        loader = Loader(train, config, spec, tokenizer, former_pixels=sampler.former_pixels)
        loaders = start_job(loader, not all(part.suits_workers for part in parts_of(train)[0]))
        batches = _Batches(sampler, loaders, spec, jobs.pop_all())
    _unclosed.add(result := _within_skip_rate(batches.prefetched(), screen, config.max_skip_rate))
    return result


@atexit.register
def _close_all() -> None:
    """Any later, grain's modules are gone and it prints tracebacks."""
    for batches in list(_unclosed):
        with contextlib.suppress(ValueError):  # Another thread is still in it.
            batches.close()


class _Pending(NamedTuple):
    calls: list[Future[TrainBatch]]
    pixels: Slot | None
    position: Position


class _Batches:
    """A thread draws each batch and has the workers begin it, some rows each, in one array."""

    def __init__(
        self,
        sampler: Sampler,
        loaders: Job[Loader],
        spec: ImageSpec | None,
        jobs: contextlib.ExitStack,
    ):
        self._sampler, self._loaders, self._jobs = sampler, loaders, jobs
        self._arrays = SharedArrays((sampler.rows, spec.size, spec.size, 3)) if spec else None
        per_worker = -(-sampler.rows // loaders.width)
        self._rows = min(max(per_worker, ROWS_A_CALL.start), ROWS_A_CALL.stop)

    def prefetched(self) -> Generator[TrainBatch, None, None]:
        pending = ThreadPrefetchDatasetIterator(self, PREFETCH)
        with contextlib.closing(pending), self._jobs:  # Ending the jobs frees a thread that waits.
            yield from map(self._finish, pending)

    def __next__(self) -> _Pending:
        draw, position = self._sampler.draw()
        slot = self._arrays.reserve() if self._arrays else None
        calls = [
            self._loaders.submit(Loader.load, draw.rows(i, i + self._rows), slot and slot.file, i)
            for i in range(0, self._sampler.rows, self._rows)
        ]
        return _Pending(calls, slot, position)

    def get_state(self) -> dict[str, Any]:
        """grain would copy it for each batch, which instead carries its own position."""
        return {}

    def _finish(self, pending: _Pending) -> TrainBatch:
        batch = _joined([call.result() for call in pending.calls])
        pixels = self._arrays.hand_over(pending.pixels) if self._arrays and pending.pixels else None
        return batch._replace(pixels=pixels, position=pending.position)


def _joined(parts: Sequence[Any]) -> Any:
    """The rows of several parts of a batch, field by field."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(_joined, zip(*parts, strict=True)))
    if isinstance(parts[0], list):
        return list(itertools.chain(*parts))
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else None


def _within_skip_rate(
    batches: Generator[TrainBatch, None, None],
    screen: Callable[[TrainBatch], TrainBatch],
    max_rate: float,
) -> Generator[TrainBatch, None, None]:
    """Counts afresh now and then, so that a disk that fails late in a run stops it too."""
    skipped, seen = SkipLog(keep=1), 0
    with contextlib.closing(batches):
        for batch in map(screen, batches):
            if batch.negatives:
                batch.negatives.valid[~batch.valid] = False
            seen += len(batch.valid)
            for name, reason in batch.skipped:
                skipped.add(name, reason)
            if skipped.count > max_rate * max(seen, SKIP_WINDOW.start):
                raise UserError(
                    f"{skipped.count:,} of the last {seen:,} records were unusable "
                    f"({skipped.summary()}): mend the source, or raise data.max_skip_rate "
                    f"from {max_rate}, and launch again"
                )
            if seen >= SKIP_WINDOW.stop:
                skipped, seen = SkipLog(keep=1), 0
            yield batch
