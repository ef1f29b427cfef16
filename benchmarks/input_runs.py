"""One measurement of our loader for input.py. `speed` also runs on the first release's code."""

import collections
import contextlib
import itertools
import json
import os
import sys
import time

import input_memory
import jax
import numpy as np

from siglip_jax.data.config import DataConfig
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.sources import open_source, sample_texts
from siglip_jax.data.tokenizer import train_tokenizer


def opened(source: str, size: int, batch_size: int, *, decode: bool = True):
    train = open_source(source)
    tokenizer = train_tokenizer(sample_texts(train, 1000), 32_000, 64)
    arguments = train, DataConfig(crop=0.9), ImageSpec(size, "bicubic"), tokenizer
    batches = training_batches(*arguments, batch_size=batch_size, seed=0, decode=decode)
    return contextlib.closing(batches)


def speed(source: str, size: int, batch_size: int, seconds: float, warm_up: float) -> dict:
    """With the default settings, and with each batch put on the device as training does it."""
    sharding = jax.sharding.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))

    def pairs_within(seconds: float) -> int:
        pairs, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            batch = next(batches)
            arrays = batch.pixels, batch.tokens, batch.valid
            jax.block_until_ready(jax.make_array_from_process_local_data(sharding, arrays))
            pairs += int(batch.valid.sum())
        return pairs

    with opened(source, size, batch_size) as batches:
        next(batches)
        pairs_within(warm_up)
        start, start_cpu = time.perf_counter(), time.process_time()
        pairs = pairs_within(seconds)
        rate, cpu = pairs / (time.perf_counter() - start), time.process_time() - start_cpu
        return {"rate": rate, "cpu": 1e6 * cpu / pairs, "memory": input_memory.megabytes()}


def mixing(source: str, batch_size: int, steps: int) -> dict:
    with opened(source, 1, batch_size, decode=False) as batches:
        names = (batch.names for batch in itertools.islice(batches, steps))
        counts = [collections.Counter(map(os.path.dirname, batch)) for batch in names]
    largest = max(max(count.values()) for count in counts)
    return {"shards": min(map(len, counts)), "fraction": largest / batch_size}


def growth(source: str, size: int, batch_size: int, steps: int) -> dict:
    start = time.perf_counter()
    with opened(source, size, batch_size) as batches:
        next(batches)
        seconds, memory = time.perf_counter() - start, [input_memory.megabytes()]
        for step, _ in enumerate(itertools.islice(batches, steps)):
            memory += [] if step % 8 else [input_memory.megabytes()]
    return {"seconds": seconds, "first": memory[0], "peak": np.max(memory)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
