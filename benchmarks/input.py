"""The input pipeline's speed on one core beside open_clip's, and its start-up on large sources.

    python benchmarks/input.py [--only speed|start] [--peer-python .venv-peers/bin/python]

Speed: both loaders read the same CSV of JPEGs, crop 90-100% of the area, resize bicubically to
224 and tokenise. Ours hands over uint8, which the model normalises on the device; open_clip's
hands over normalised floats. Each runs in a process of its own, held to one core, and open_clip is
credited with the better of 0 and 1 worker processes. Linux only.

Start-up: `siglip train quickstart` on a large table, from process start to the end of its first
step; and the pipeline's first batch from tar shards of growing size.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import tables
import timing
from PIL import Image

SIZE, BATCH_SIZE, WARM_UP, PICTURES = 224, 64, 4, 128
CAPTION = "{}, a photograph of something or other on an old wooden table"


def photo(side: int, seed: int) -> bytes:
    """Noise with a photograph's falling spectrum, so that it compresses about as well as one."""
    rng = np.random.default_rng(seed)
    pixels = np.full((side, side, 3), 128.0)
    for cells in (4, 16, 64, side // 4, side // 2):
        noise = rng.normal(0, 1, (cells, cells, 1)) + rng.normal(0, 0.3, (cells, cells, 3))
        layer = Image.fromarray((128 + 30 * noise).clip(0, 255).astype(np.uint8))
        smooth = np.asarray(layer.resize((side, side), Image.Resampling.BICUBIC))
        pixels += (smooth - 128.0) * 1.6 / cells**0.3
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_table(folder: Path, photos: list[bytes], rows: int) -> str:
    for number, jpeg in enumerate(photos):
        (folder / f"{number}.jpg").write_bytes(jpeg)
    with (folder / "pairs.csv").open("w") as file:
        file.write("filepath,title\n")
        for row in range(rows):
            file.write(f'{folder}/{row % len(photos)}.jpg,"{CAPTION.format(row)}"\n')
    return str(folder / "pairs.csv")


def write_shard(path: Path, photos: list[bytes], samples: int) -> str:
    with tarfile.open(path, "w") as archive:
        for key in range(samples):
            sample = {"jpg": photos[key % len(photos)], "txt": CAPTION.format(key).encode()}
            for kind, content in sample.items():
                header = tarfile.TarInfo(f"{key:09}.{kind}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
            archive.members.clear()  # A child's peak memory starts from this process's.
    return str(path)


def our_pictures_per_second(source: str, batches: int, warm_up: int) -> float:
    from siglip_jax.data.config import DataConfig
    from siglip_jax.data.images import ImageSpec
    from siglip_jax.data.pipeline import training_batches
    from siglip_jax.data.sources import open_source, sample_texts
    from siglip_jax.data.tokenizer import train_tokenizer

    config = DataConfig(crop=0.9)  # a crop rules out caching pictures
    train = open_source(source)
    tokenizer = train_tokenizer(sample_texts(train, 100), 1000, 64)
    spec = ImageSpec(SIZE, "bicubic")
    endless = training_batches(train, config, spec, tokenizer, batch_size=BATCH_SIZE, seed=0)
    for _ in range(warm_up):
        next(endless)
    start = time.perf_counter()
    for _ in range(batches):
        next(endless)
    rate = batches * BATCH_SIZE / (time.perf_counter() - start)
    endless.close()
    return rate


def run(command: list[str], one_core: bool = False) -> tuple[str, float, float]:
    """The command's output, wall time in seconds and peak memory in MB."""
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))] if one_core else []
    start = time.perf_counter()
    with subprocess.Popen([*pin, *command], stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def ours(source: str, batches: int, warm_up: int) -> list[str]:
    return [sys.executable, __file__, "--job", json.dumps([source, batches, warm_up])]


def speed(folder: Path, args: argparse.Namespace) -> list[tuple]:
    script = str(Path(__file__).with_name("input_open_clip.py"))
    tables.header("JPEGs", "siglip_jax, pictures a second", "open_clip", "Speed-up")
    goals = []
    for side, least in ((1000, 2), (256, 1)):
        photos = [photo(side, seed) for seed in range(min(PICTURES, args.batches * 4))]
        table = write_table(folder, photos, rows=100_000)  # no caption comes twice
        job = {"table": table, "size": SIZE, "batch_size": BATCH_SIZE}
        job |= {"batches": args.batches, "warm_up": WARM_UP}
        theirs = [[args.peer_python, script, json.dumps(job | {"workers": n})] for n in (0, 1)]
        commands = [ours(table, args.batches, WARM_UP), *theirs] * args.repeats
        rates = [float(run(command, one_core=True)[0].split()[-1]) for command in commands]
        our_rates, their_rates = rates[::3], max(rates[1::3], rates[2::3], key=sum)
        gain = sum(our_rates) / sum(their_rates)
        name = f"{side:,} px, {len(photos[0]) // 1000} kB"
        tables.row(name, tables.spread(our_rates), tables.spread(their_rates), f"{gain:.2f}×")
        goals.append((f"Speed-up at {side:,} px", gain, "≥", least))
    return goals


def start_up(folder: Path, args: argparse.Namespace) -> list[tuple]:
    photos = [photo(32, seed) for seed in range(PICTURES)]
    table = write_table(folder, photos, args.rows)
    train = [sys.executable, "-m", "siglip_jax", "train", "quickstart", "--steps", "1"]
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "False"  # as in a first run
    started = time.time()
    _, _, memory = run([*train, "--workdir", f"{folder}/run", "--data.source", table])
    seconds = (folder / "run/metrics.jsonl").stat().st_mtime - started
    name = f"{args.rows:,} rows ({os.path.getsize(table) / 1e6:,.0f} MB)"
    tables.header("From process start to", "Seconds", "Peak MB")
    tables.row(f"the end of the first step, on {name}", *map(tables.figure, (seconds, memory)))
    goals = [("Seconds to that step", seconds, "≤", 30), ("Its peak MB", memory, "≤", 2000)]
    for samples in args.samples:
        _, *costs = run(ours(write_shard(folder / "0.tar", photos, samples), 1, 0))
        tables.row(f"the first batch of a tar of {samples:,} samples", *map(tables.figure, costs))
    return goals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["speed", "start"])
    parser.add_argument("--peer-python", default=timing.PEER_PYTHON)
    parser.add_argument("--batches", type=int, default=24, help="timed in each speed run")
    parser.add_argument("--repeats", type=int, default=2, help="speed runs")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--samples", type=int, nargs="+", default=[20_000, 400_000])
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(our_pictures_per_second(*args.job))
        return 0
    goals = []
    for name, measure in (("speed", speed), ("start", start_up)):
        if args.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                goals += measure(Path(folder), args)
    return tables.targets(*goals)


if __name__ == "__main__":
    sys.exit(main())
