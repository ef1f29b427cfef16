"""What caching a locked image tower's embeddings saves, through `siglip train finetune_lit`.

    python benchmarks/locked_image.py [--model NAME] [--sizes 224 384]

The source is one batch of pictures, so every step is an epoch. The first is left out.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import tables
import timing

from siglip_jax.data.sources import open_source

BATCH_SIZE, EPOCHS = 32, 4


def write_pairs(folder):
    folder.mkdir()
    for record in open_source("scenes").take(range(BATCH_SIZE)):
        (folder / f"{record.index}.bmp").write_bytes(record.read())
        (folder / f"{record.index}.txt").write_text(record.texts[0])


def seconds_per_epoch(model, size, cached):
    with tempfile.TemporaryDirectory() as scratch:
        write_pairs(pairs := Path(scratch, "pairs"))
        settings = {
            "workdir": Path(scratch, "run"),
            "init": model,
            "model.image.size": size,
            "cache_images": cached,
            "data.source": pairs,
            "data.holdout": 0,
            "batch_size": BATCH_SIZE,
            "epochs": EPOCHS,
            "log_every": 1,
            "eval_limit": 1,
        }
        timing.siglip("train", "finetune_lit", **settings)
        rows = map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines()[1:])
        return [BATCH_SIZE / row["pairs_per_second"] for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 384])
    args = parser.parse_args()
    tables.header("Image size", "Seconds an epoch, uncached", "Cached", "Speed-up")
    goals = []
    for size in args.sizes:
        plain, cached = (seconds_per_epoch(args.model, size, cached) for cached in (False, True))
        gain = timing.speed_up(cached, plain)
        tables.row(size, tables.spread(plain), tables.spread(cached), f"{gain:.2f}×")
        goals.append((f"Speed-up at {size} px", gain, "≥", 3))
    return tables.targets(*goals)


if __name__ == "__main__":
    sys.exit(main())
