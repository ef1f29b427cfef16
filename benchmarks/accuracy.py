"""Wall time from process start to the accuracy that open_clip's SigLIP training reaches.

    python benchmarks/accuracy.py [--parts | --tune] [--tasks emoji fashion_mnist]

Both trainers run as commands, in turn, on the same files, towers, tokenizer and batch size. Ours
has no compilation cache, and its time includes evaluation and the report; open_clip is scored
afterwards, untimed. The scripts in examples/ prepare the data.

--parts changes one part of our recipe at a time. --tune tries half and twice each learning rate,
with a seed of its own.
"""

import argparse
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


class Task(NamedTuple):
    peer_epochs: int
    steps: int


TASKS = {
    "emoji": Task(peer_epochs=20, steps=200),
    "fashion_mnist": Task(peer_epochs=1, steps=170),
}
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
        "steps": TASKS[name].steps,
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


def train_peer(name, folder, seed, rate=PEER_RATE):
    task = TASKS[name]
    pairs = len((folder / "train.csv").read_text("utf-8").splitlines()) - 1
    with tempfile.TemporaryDirectory() as logs:
        options = {
            "model": f"local-dir:{folder}",
            "train-data": folder / "train.csv",
            "csv-separator": ",",
            "batch-size": BATCH_SIZE,
            "epochs": task.peer_epochs,
            "lr": rate,
            "warmup": round(task.peer_epochs * (pairs // BATCH_SIZE) / 10),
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
        checkpoint = f"{logs}/run/checkpoints/epoch_{task.peer_epochs}.pt"
        output = timing.run_quietly(timing.PEER_PYTHON, score, folder, checkpoint)
    return Result(seconds, float(output.split()[-1]))


def compare(folders):
    tables.header("Data", "Trainer", "Seconds", "R@1, %")
    goals = []
    for name, folder in folders.items():
        turns = [(train_ours(name, folder, s), train_peer(name, folder, s)) for s in SEEDS]
        ours, theirs = (columns(results) for results in zip(*turns, strict=True))
        for trainer, runs in (("siglip_jax", ours), ("open_clip", theirs)):
            tables.row(
                name, trainer, tables.spread(runs.seconds), tables.spread(runs.accuracy, 100)
            )
        lead = statistics.mean(ours.accuracy) - statistics.mean(theirs.accuracy)
        goals += [
            (f"{name}: lead in mean R@1, points", 100 * lead, "≥", 0),
            (f"{name}: speed-up", timing.speed_up(ours.seconds, theirs.seconds), "≥", 2),
            (f"{name}: waiting for input, %", 100 * statistics.mean(ours.input_wait), "≤", 3),
        ]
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
            result = train_peer(name, folder, TUNING_SEED, rate)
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
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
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
