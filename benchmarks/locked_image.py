"""What caching a locked image tower's embeddings saves, through `siglip train finetune_lit`.

    python benchmarks/locked_image.py [--model NAME] [--sizes 224 384]

The source is one batch of pictures, so every step is an epoch. The first is left out.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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
        flags = [f"--{key}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "siglip_jax", "train", "finetune_lit", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines()[1:])
        return statistics.median(BATCH_SIZE / row["pairs_per_second"] for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 384])
    args = parser.parse_args()
    print("| Image size | Uncached, s | Cached, s | Speed-up |\n|---|---|---|---|")
    for size in args.sizes:
        plain, cached = (seconds_per_epoch(args.model, size, cached) for cached in (False, True))
        print(f"| {size} | {plain:.2f} | {cached:.2f} | {plain / cached:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
