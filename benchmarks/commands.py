"""Every command, from process start, on a small and a large source; and what training waits for.

    python benchmarks/commands.py [--sizes 256 16384]

The model is the `tiny` preset, so that what is timed is the work around it. Commands have a warm
compilation cache unless the row says otherwise.
"""

import argparse
import csv
import functools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import tables
import timing

from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.cli.main import COMMANDS
from siglip_jax.data.sources import open_source
from siglip_jax.evaluation.ranking import match_ranks
from siglip_jax.models.presets import PRESETS
from siglip_jax.models.weights import weight_shapes


def write_table(folder, rows):
    """Pictures and captions that all differ."""
    folder.mkdir()
    pairs = [("image", "caption")]
    for record in open_source("scenes").take(rows):
        (folder / f"{record.index}.bmp").write_bytes(record.read())
        pairs.append((f"{record.index}.bmp", f"{record.texts[0]} {record.index}"))
    with open(folder / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows(pairs)
    return folder / "pairs.csv"


def timed(*arguments, **options):
    return timing.seconds_of(functools.partial(timing.siglip, *arguments, **options))


def train(source, workdir):
    return timed("train", "quickstart", workdir=workdir, steps=10, **{"data.source": source})


def on_source(model, source):
    index, reference = source.with_name("index"), source.with_name("reference")
    drawing = source.with_name("drift.html")
    train(source, source.with_name("warm_up"))  # Each source has a vocabulary of its own size.
    return {
        "`train`, 10 steps and evaluation": train(source, source.with_name("run")),
        "`data`": timed("data", source),
        "`eval`": timed("eval", model, source),
        "`embed`": timed("embed", model, source, out=index),
        "`embed`, with nothing new": timed("embed", model, source, out=index),
        "`search`": timed("search", index, "a red ring"),
        "`drift fit`": timed("drift", "fit", model, source, out=reference),
        "`drift check`": timed("drift", "check", reference, source, report=drawing),
    }


def checkpoint_stall(preset, folder):
    """Seconds for which a save holds training up, and until it is written; weights and AdamW's."""
    rng, shapes = np.random.default_rng(0), weight_shapes(PRESETS[preset])
    weights = {k: jax.device_put(rng.random(s.shape, np.float32)) for k, s in shapes.items()}
    moments = {f"{moment}/{k}": w + 0 for moment in ("mu", "nu") for k, w in weights.items()}
    checkpoints = Checkpoints(folder, keep=1)
    stall = timing.seconds_of(checkpoints.save, 1, weights, jax.block_until_ready(moments), {})
    return stall, stall + timing.seconds_of(checkpoints.__exit__, None)


def ranking_seconds(pairs):
    vectors = np.random.default_rng(0).standard_normal((2, pairs, 768), np.float32) / 768**0.5
    return timing.seconds_of(match_ranks, *vectors, np.arange(pairs).repeat(2).reshape(-1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 16_384])
    sizes = parser.parse_args().sizes
    helps = [timed("--help") for _ in range(5)]
    slowest_help = max(min(timed(name, "--help") for _ in range(3)) for name in COMMANDS)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_CACHE_HOME"] = name  # an empty compilation cache
        sources = [write_table(scratch / str(size), range(size)) for size in sizes]
        # `drift fit` refuses the pairs that a model has trained on.
        other = write_table(scratch / "other", range(max(sizes), max(sizes) + sizes[0]))
        model, picture = scratch / "model", sources[0].with_name("0.bmp")
        alone = {
            "`siglip --help`": statistics.median(helps),
            "the slowest command's `--help`": slowest_help,
            "`train`, 10 steps and evaluation, with no cache": train(other, model),
            "`classify`, with no cache": timed("classify", model, picture, labels="a ring"),
            "`classify`": timed("classify", model, picture, labels="a ring"),
            "`train siglip_b16 --dry_run`, with no cache": timed(
                "train", "siglip_b16", "--dry_run", micro_batch_size=64
            ),
        }
        for kind in ("hf", "stablehlo", "onnx", "triton"):
            alone[f"`export --format {kind}`"] = timed(
                "export", model, format=kind, out=scratch / kind
            )
        for preset in ("tiny", "B/16"):
            stall, whole = checkpoint_stall(preset, scratch / preset)
            alone[f"a checkpoint of {preset}: training waits"] = stall
            alone[f"a checkpoint of {preset}: written"] = whole
        columns = [on_source(model, source) for source in sources]
    for column, size in zip(columns, sizes, strict=True):
        column["ranking alone, at d = 768"] = ranking_seconds(size)

    tables.header("Seconds for", *(f"{size:,} pairs" for size in sizes))
    for title in columns[0]:
        tables.row(title, *(tables.figure(column[title]) for column in columns))
    tables.header("Task", "Seconds")
    for title, seconds in alone.items():
        tables.row(title, tables.figure(seconds))
    return tables.targets(("Seconds for any `--help`", max(*helps, slowest_help), "≤", 0.5))


if __name__ == "__main__":
    sys.exit(main())
