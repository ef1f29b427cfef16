"""The input pipeline: its speed beside open_clip's, how well it mixes, and how soon it starts.

    python benchmarks/input.py [--only speed|mixing|start] [--peer-python .venv-peers/bin/python]

Speed: every loader reads the same img2dataset-style tars of real photographs, crops 90-100% of the
area, resizes bicubically to 224 and tokenises. Ours hands over uint8, which the model normalises on
the device; open_clip's hands over normalised floats, and is credited with its best number of
workers and batch size. Each runs in a process of its own, held with its workers to one core or two.
A run is long because our shuffle buffer grows in steps, each of which slows a few seconds.

It needs Linux, Debian's mate-backgrounds (or --photos), and this repository's history.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import input_data
import numpy as np
import tables
import timing

HERE = Path(__file__).parent
FIRST_RELEASE = "ef421ca"
SIZE, BATCH_SIZE, PICTURES = 224, 256, 192
PEER_BATCH_SIZES = (32, 256)  # A small batch of floats stays in the processor's cache.
WARM_UP_SECONDS, TRIAL_SECONDS = 3, 8
MIXED_BATCH, MIXED_SHARDS = 4096, 256


def measured(*command: object, cores: int | None = None) -> dict:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return json.loads(timing.run_quietly("taskset", "-c", allowed, *command).splitlines()[-1])


def ours(what: str, cores: int | None = None, code: Path = HERE.parent, **job: object) -> dict:
    python = "env", f"PYTHONPATH={code}", "JAX_PLATFORMS=cpu", sys.executable
    return measured(*python, HERE / "input_runs.py", what, json.dumps(job), cores=cores)


def first_release(folder: Path) -> Path:
    command = ["git", "-C", HERE.parent, "archive", FIRST_RELEASE, "siglip_jax"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder, filter="data")
    return folder


def speed(folder: Path, args: argparse.Namespace) -> list[tuple]:
    old = first_release(folder / "old")
    titles = "Pairs a second", "Trainer's CPU, µs a pair", "MB"
    tables.header("JPEGs", "Loader", "Cores", *titles)
    goals = []
    for side, length in ((256, 512), (1000, 96)):
        photos = input_data.photographs(args.photos, side, PICTURES)
        source = input_data.write_shards(folder / str(side), photos, [length] * 64, 64)
        job = {"source": source, "size": SIZE, "batch_size": BATCH_SIZE}
        job |= {"seconds": args.seconds, "warm_up": WARM_UP_SECONDS}

        def theirs(cores: int, workers: int, batch_size: int, job: dict = job) -> dict:
            settings = json.dumps(job | {"workers": workers, "batch_size": batch_size})
            return measured(args.peer_python, HERE / "input_open_clip.py", settings, cores=cores)

        trials = [(workers, size) for workers in (0, 1) for size in PEER_BATCH_SIZES]
        brief = job | {"seconds": TRIAL_SECONDS}
        workers, size = max(trials, key=lambda trial: theirs(1, *trial, brief)["rate"])
        rounds = [
            {
                ("siglip_jax", 1): ours("speed", 1, **job),
                ("siglip_jax", 2): ours("speed", 2, **job),
                (f"at `{FIRST_RELEASE}`", 1): ours("speed", 1, old, **job),
                ("open_clip", 1): theirs(1, workers, size),
                ("open_clip", 2): theirs(2, 2, size),
            }
            for _ in range(args.repeats)
        ]
        name = f"{side:,} px, {statistics.mean(map(len, photos)) / 1000:.0f} kB"
        medians = []
        for loader in rounds[0]:
            runs = {key: [one[loader][key] for one in rounds] for key in ("rate", "cpu", "memory")}
            medians.append({key: statistics.median(values) for key, values in runs.items()})
            costs = (tables.figure(medians[-1][key]) for key in ("cpu", "memory"))
            tables.row(name, *loader, tables.spread(runs["rate"]), *costs)
        one, two, former, peer, _ = (median["rate"] for median in medians)
        if side == 256:
            goals += [(f"One core against `{FIRST_RELEASE}`, 256 px", one / former, "≥", 2)]
        goals += [
            (f"One core against open_clip, {side:,} px", one / peer, "≥", 3),
            (f"Two cores against one, {side:,} px", two / one, "≥", 1.8),
            (f"Trainer's µs a pair, {side:,} px", max(m["cpu"] for m in medians[:2]), "≤", 25),
        ]
    return goals


def mixing(folder: Path, args: argparse.Namespace) -> list[tuple]:
    """The worst of all batches in an epoch and a bit, from shards of unequal length."""
    lengths = np.random.default_rng(0).integers(300, 1500, 16).tolist()
    photos = input_data.photographs(args.photos, 256, PICTURES)
    source = input_data.write_shards(folder / "shards", photos, lengths, MIXED_SHARDS)
    steps = round(1.2 * MIXED_SHARDS * statistics.mean(lengths) / MIXED_BATCH)
    worst = ours("mixing", source=source, batch_size=MIXED_BATCH, steps=steps)
    return [
        (f"Fewest shards in any of {steps} batches of {MIXED_BATCH:,}", worst["shards"], "≥", 32),
        ("Largest share of a batch from one shard, %", 100 * worst["fraction"], "≤", 10),
    ]


def start(folder: Path, args: argparse.Namespace) -> list[tuple]:
    photos = input_data.photographs(args.photos, 256, PICTURES)
    titles = (
        "Seconds to the first batch",
        "MB then",
        f"Most MB in {args.steps * BATCH_SIZE:,} pairs",
    )
    tables.header("Source, of 256 px JPEGs", *titles)
    costs = []
    for shards in (64, 4096):
        source = input_data.write_shards(folder / str(shards), photos, [2000], shards)
        costs.append(
            ours("growth", source=source, size=SIZE, batch_size=BATCH_SIZE, steps=args.steps)
        )
        name = f"{shards:,} shards, {2000 * shards:,} pairs"
        tables.row(name, *map(tables.figure, costs[-1].values()))
    seconds, _, memory = (costs[1][key] / costs[0][key] for key in costs[0])
    return [
        ("Seconds to the first batch, 64× the source against 1×", seconds, "≤", 1.25),
        ("Most MB, 64× the source against 1×", memory, "≤", 1.25),
        *large_table(folder, args.rows),
    ]


def large_table(folder: Path, rows: int) -> list[tuple]:
    """`siglip train quickstart`, from process start to the end of its first step."""
    table = input_data.write_table(folder, [input_data.photo(32, n) for n in range(128)], rows)
    train = [sys.executable, "-m", "siglip_jax", "train", "quickstart", "--steps", "1"]
    train += ["--workdir", f"{folder}/run", "--data.source", table]
    first_run = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "False"}
    started = time.time()
    with subprocess.Popen(train, stdout=subprocess.DEVNULL, env=first_run) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(train)}")
    seconds = (folder / "run/metrics.jsonl").stat().st_mtime - started
    name = f"a table of {rows:,} rows ({os.path.getsize(table) / 1e6:,.0f} MB)"
    return [
        (f"Seconds to the end of the first step, on {name}", seconds, "≤", 30),
        ("That trainer's peak MB", usage.ru_maxrss * 1024 / 1e6, "≤", 2000),
    ]


def main() -> int:
    parts = {"speed": speed, "mixing": mixing, "start": start}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--peer-python", default=timing.PEER_PYTHON)
    parser.add_argument("--photos", default=input_data.PHOTOGRAPHS, help="a folder of large JPEGs")
    parser.add_argument("--seconds", type=float, default=30, help="timed in each speed run")
    parser.add_argument("--repeats", type=int, default=3, help="speed runs")
    parser.add_argument("--steps", type=int, default=800, help="over which memory is watched")
    parser.add_argument("--rows", type=int, default=10_000_000)
    args = parser.parse_args()
    goals = []
    for name, measure in parts.items():
        if args.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                goals += measure(Path(folder), args)
    return tables.targets(*goals)


if __name__ == "__main__":
    sys.exit(main())
