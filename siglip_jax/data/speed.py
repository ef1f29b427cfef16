"""How many pairs a second this host can feed to training."""

import contextlib
import dataclasses
import time

from siglip_jax.data.config import DataConfig
from siglip_jax.data.counting import records_up_to
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.records import Source
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.workers.pool import default_size

ROWS_FOR_A_WORKER = 64
WARM_UP_FRACTION = 0.2  # of the time


def measure_speed(
    train: Source, config: DataConfig, spec: ImageSpec, tokenizer: Tokenizer, seconds: float
) -> dict[str, float]:
    """Takes batches as fast as they come. Only usable pairs count."""
    workers = default_size() if config.workers is None else config.workers
    config = dataclasses.replace(config, workers=workers, max_skip_rate=1.0)
    size = records_up_to(train, ROWS_FOR_A_WORKER * max(workers, 4))
    batches = training_batches(train, config, spec, tokenizer, batch_size=size, seed=0)

    def pairs_within(seconds: float) -> int:
        pairs, end = int(next(batches).valid.sum()), time.perf_counter() + seconds
        while time.perf_counter() < end:
            pairs += int(next(batches).valid.sum())
        return pairs

    with contextlib.closing(batches):
        pairs_within(WARM_UP_FRACTION * seconds)
        start, start_cpu = time.perf_counter(), time.process_time()
        pairs = pairs_within((1 - WARM_UP_FRACTION) * seconds)
        taken, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    return {
        "pairs_per_second": pairs / taken,
        "workers": workers,
        "trainer_microseconds_per_pair": 1e6 * cpu / max(pairs, 1),  # of CPU, in this process
        "image_size": spec.size,
        "batch_size": size,
    }
