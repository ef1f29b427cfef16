"""Shards from a bucket whose every answer is 30 ms late, beside the same shards on a disk.

    python benchmarks/bucket.py

The bucket is the tests' server, on one core. The reader is a process of its own on another, so all
that its client costs counts against it. The disk's files are in the page cache. Linux only.
"""

import argparse
import contextlib
import json
import os
import pathlib
import statistics
import sys
import tempfile
import time

import tables
import timing
from input_data import CAPTION, photo

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # for the tests' server and writers

DELAY, SIZE, BATCH_SIZE = 0.03, 224, 64


def write_tars(folder, pairs, shards):
    from tests.data.corpus import write_tar

    for shard in range(shards):
        members = [
            (f"{key:09}.{kind}", content)
            for key, (image, text) in enumerate(pairs[shard::shards])
            for kind, content in (("jpg", image), ("txt", text.encode()))
        ]
        write_tar(folder / f"{shard:05}.tar", members)
    return folder


def write_parquet(folder, pairs, shards):
    import pyarrow.parquet

    for shard in range(shards):
        table = pyarrow.Table.from_pylist(
            [{"jpg": i, "caption": t} for i, t in pairs[shard::shards]]
        )
        pyarrow.parquet.write_table(table, folder / f"{shard:05}.parquet", row_group_size=100)
    return folder


def pairs_per_second(spec, stage, pairs):
    """Of one pass over the source, from the first request for a shard."""
    from siglip_jax.data.batches import ordered_batches
    from siglip_jax.data.images import ImageSpec
    from siglip_jax.data.sources import open_source

    source = open_source(spec)
    start = time.perf_counter()
    if stage == "decoded":
        batches = ordered_batches(source, ImageSpec(SIZE), BATCH_SIZE)
        count = sum(len(batch.records) for batch in batches)
    else:
        count = sum(bool(record.read()) for record in source.records())
    assert count == pairs
    return pairs / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=9000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(pairs_per_second(*args.job))
        return 0

    from siglip_jax.storage import Path
    from tests.bucket.server import Server, is_isolated, upload
    from tests.data import corpus

    if not is_isolated():
        os.execv(ROOT / "tests/isolated.sh", ["isolated.sh", sys.executable, *sys.argv])
    readers_core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    server = Server()
    os.environ |= server.environment

    def rate(*job):
        pin = "taskset", "-c", readers_core
        return float(timing.run_quietly(*pin, sys.executable, __file__, "--job", json.dumps(job)))

    photos = [photo(256, seed) for seed in range(128)]
    # The tail makes each file a different one, which Parquet would otherwise store once.
    pairs = [(photos[n % 128] + b"%d" % n, CAPTION.format(n)) for n in range(args.pairs)]
    kinds = {
        "3 tars": lambda folder: write_tars(folder, pairs, 3),
        "60 tars": lambda folder: write_tars(folder, pairs, 60),
        "3 Parquet files": lambda folder: write_parquet(folder, pairs, 3),
        "3 TFRecord files": lambda folder: corpus.write_tfrecords(folder, pairs),
    }
    titles = "Shards", "MB", "Requests", "Pictures", "Disk, a second", "Bucket", "Bucket ÷ disk"
    tables.header(*titles)
    shares, costs = [], []
    for number, (name, write) in enumerate(kinds.items()):
        with tempfile.TemporaryDirectory() as scratch:
            with contextlib.redirect_stdout(sys.stderr):  # TFDS talks.
                local, remote = str(write(pathlib.Path(scratch))), f"gs://bucket/{number}"
            upload(local, Path(remote))
            megabytes = sum(os.path.getsize(f"{local}/{f}") for f in Path(local).files()) / 1e6
            for stage in ("decoded", "not decoded"):
                server.reset()
                server.delay = DELAY
                turns = [
                    [rate(spec, stage, args.pairs) for spec in (local, remote)]
                    for _ in range(args.repeats)
                ]
                disk, bucket = zip(*turns, strict=True)
                share = statistics.median(bucket) / statistics.median(disk)
                requests = len(server.requests) // args.repeats
                rates = tables.spread(disk), tables.spread(bucket), f"{share:.2f}"
                tables.row(name, f"{megabytes:.0f}", requests, stage, *rates)
                shares += [share] if stage == "decoded" else []
                costs.append(requests / megabytes)
            server.reset()
    return tables.targets(
        ("Bucket ÷ disk, decoded, at worst", min(shares), "≥", 0.9),
        ("Requests a megabyte, at worst", max(costs), "≤", 1),
    )


if __name__ == "__main__":
    sys.exit(main())
