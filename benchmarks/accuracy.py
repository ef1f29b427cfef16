"""Wall time from process start to the accuracy that open_clip's SigLIP training reaches.

    python benchmarks/accuracy.py [--parts | --tune] [--tasks emoji fashion_mnist]

Both trainers run as commands, on the same files, towers, tokenizer and batch size. Ours
has no compilation cache, and its time includes evaluation and the report; open_clip is scored
afterwards, untimed. Ours tries longer and longer schedules until its mean R@1 is as good.
The scripts in examples/ prepare the data.

--parts changes one part of our recipe at a time. --tune tries half and twice each learning rate,
with a seed of its own.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tables
import timing
from accuracy_data import prepare

BATCH_SIZE = 128
SEEDS, TUNING_SEED = (0, 1, 2), 100
# Start-up and compiling weigh more in a short run, so there are two budgets.
PEER_EPOCHS = {"emoji": (20, 40), "fashion_mnist": (1, 2)}
SCHEDULES = (100, 125, 160, 200, 250, 320, 400, 500, 640, 800, 1000)  # our steps
PART_STEPS = 250  # for --parts and --tune
# The best of a grid with a factor of 2, which was the same on both data sets.
PEER_RATE = 1e-3
MUON = {"optimizer.kind": "muon", "optimizer.learning_rate": 1e-2}
ADAMW = {"optimizer.kind": "adamw", "optimizer.learning_rate": 2e-3, "optimizer.warmup": 0.25}


class Result(NamedTuple):
    seconds: float
    accuracy: float
    step_seconds: float = 0.0
    input_wait: float = 0.0


def train_ours(name, folder, seed, changes=None, cache=False):
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(cache)
    settings = {
        "data.source": folder / "train.csv",
        "data.eval_source": folder / "test.csv",
        "data.flip": False,
        "batch_size": BATCH_SIZE,
        "steps": PART_STEPS,
        **MUON,
        "seed": seed,
    }
    with tempfile.TemporaryDirectory() as workdir:
        start = time.perf_counter()
        timing.siglip("train", name, workdir=workdir, **settings | (changes or {}))
        seconds = time.perf_counter() - start
        scores = json.loads(Path(workdir, "eval.json").read_text())
        rows = list(map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines()))
    step = statistics.median(row["batch_size"] / row["pairs_per_second"] for row in rows)
    waited = statistics.mean(row["input_wait"] for row in rows[1:])
    return Result(seconds, scores["image_to_text_r1"], step, waited)


def train_peer(folder, epochs, seed, rate=PEER_RATE):
    pairs = len((folder / "train.csv").read_text("utf-8").splitlines()) - 1
    with tempfile.TemporaryDirectory() as logs:
        options = {
            "model": f"local-dir:{folder}",
            "train-data": folder / "train.csv",
            "csv-separator": ",",
            "batch-size": BATCH_SIZE,
            "epochs": epochs,
            "lr": rate,
            "warmup": round(epochs * (pairs // BATCH_SIZE) / 10),
            **{"beta2": 0.95, "wd": 0.1, "grad-clip-norm": 1, "seed": seed},
            **{"device": "cpu", "precision": "fp32", "workers": 1},
            **{"logs": logs, "name": "run", "save-frequency": 0},
        }
        # It loads in a process of its own on one core, and trains on the others.
        threads = max(1, len(os.sched_getaffinity(0)) - 1)
        command = [
            *("env", f"OMP_NUM_THREADS={threads}", "HF_HUB_OFFLINE=1", timing.PEER_PYTHON),
            *("-m", "open_clip_train.main", "--siglip", "--persistent-workers"),
            *(f"--{key}={value}" for key, value in options.items()),
            *("--aug-cfg", "scale=(1,1)", "ratio=(1,1)"),  # no crop, as for ours
        ]
        seconds = timing.seconds_of(timing.run_quietly, *command)
        score = Path(__file__).with_name("accuracy_open_clip.py")
        checkpoint = f"{logs}/run/checkpoints/epoch_{epochs}.pt"
        output = timing.run_quietly(timing.PEER_PYTHON, score, folder, checkpoint)
    return Result(seconds, float(output.split()[-1]))


def shortest_to_reach(accuracy, with_steps):
    """The first of our schedules whose mean is as accurate, or else the longest; and its runs."""
    for steps in SCHEDULES:
        if statistics.mean((runs := with_steps(steps)).accuracy) >= accuracy:
            break
    return steps, runs


def with_every_seed(name, folder, steps):
    return columns([train_ours(name, folder, seed, {"steps": steps}) for seed in SEEDS])


def compare(folders):
    tables.header("Data", "Trainer", "Seconds", "R@1, %", "Mean R@1")
    goals = []
    for name, folder in folders.items():
        with_steps = functools.cache(functools.partial(with_every_seed, name, folder))
        for epochs in PEER_EPOCHS[name]:
            theirs = columns([train_peer(folder, epochs, seed) for seed in SEEDS])
            steps, ours = shortest_to_reach(statistics.mean(theirs.accuracy), with_steps)
            titles = f"open_clip, epochs: {epochs}", f"siglip_jax, steps: {steps}"
            for title, runs in zip(titles, (theirs, ours), strict=True):
                mean = tables.figure(100 * statistics.mean(runs.accuracy))
                cells = tables.spread(runs.seconds), tables.spread(runs.accuracy, 100), mean
                tables.row(name, title, *cells)
            reached = statistics.mean(ours.accuracy) >= statistics.mean(theirs.accuracy)
            gain = timing.speed_up(ours.seconds, theirs.seconds) if reached else 0
            goals.append((f"{name}, epochs: {epochs}, speed-up", gain, "≥", 2))
        waited = 100 * statistics.mean(ours.input_wait)
        goals.append((f"{name}, waiting for input, %", waited, "≤", 3))
    return tables.targets(*goals)


def parts(folders):
    tables.header("Data", "Recipe", "R@1, %", "ms a step")
    for name, folder in folders.items():
        variants = {
            "the default": {},
            "with AdamW": ADAMW,
            "with b = −10": {"loss.bias": -10},
            "with half the patches, and all in the last fifth": {
                "patch_drop": 0.5,
                "unmasked_finish": 0.2,
            },
            "the paper's: AdamW, b = −10, repeats are negatives": ADAMW
            | {"loss.bias": -10, "loss.match_repeats": False, "compute.share_captions": False},
        }
        if name == "fashion_mnist":  # Emoji names all differ.
            variants["with every caption embedded"] = {"compute.share_captions": False}
        for title, changes in variants.items():
            runs = columns([train_ours(name, folder, s, changes, cache=True) for s in SEEDS])
            cells = tables.spread(runs.accuracy, 100), tables.spread(runs.step_seconds, 1000)
            tables.row(name, title, *cells)


def tune(folders):
    tables.header("Data", "Trainer", "Learning rate", "R@1, %")
    for name, folder in folders.items():
        for factor in (0.5, 1, 2):
            rate = factor * PEER_RATE
            result = train_peer(folder, PEER_EPOCHS[name][0], TUNING_SEED, rate)
            tables.row(name, "open_clip", rate, tables.figure(100 * result.accuracy))
            for recipe in (MUON, ADAMW):
                rate = factor * recipe["optimizer.learning_rate"]
                changes = recipe | {"optimizer.learning_rate": rate}
                result = train_ours(name, folder, TUNING_SEED, changes)
                tables.row(
                    name, recipe["optimizer.kind"], rate, tables.figure(100 * result.accuracy)
                )


def columns(results):
    return Result(*zip(*results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=PEER_EPOCHS, default=list(PEER_EPOCHS))
    for job in (parts, tune):
        parser.add_argument(f"--{job.__name__}", dest="job", action="store_const", const=job)
    args = parser.parse_args()
    timing.use_huge_pages()
    folders = {name: Path("datasets/accuracy", name) for name in args.tasks}
    for name, folder in folders.items():
        prepare(name, folder)
    return (args.job or compare)(folders)


if __name__ == "__main__":
    sys.exit(main())
