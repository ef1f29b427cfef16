"""The paper's configs, compiled for a cluster that is not at hand: the table of docs/scaling.md.

    python benchmarks/paper_configs.py [--target h100:64]

It needs that platform's compiler (`siglip-jax[cuda]` or `[tpu]`), and no device.
"""

import argparse
import sys

import jax
import tables

from siglip_jax.target import Target
from siglip_jax.train.config_file import load_config
from siglip_jax.train.sizing.dry_run import dry_run

RUNS = (
    ("siglip_b16", {}),
    ("siglip_l16", {}),
    ("siglip_so400m", {}),
    ("siglip_so400m", {"model.image.size": 384}),
    ("siglit", {}),
    ("siglit", {"cache_images": "false"}),
)
OPERATIONS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="h100:64")
    jax.config.update("jax_platforms", "cpu")
    target = Target.parse(parser.parse_args().target)
    if not target.can_compile:
        sys.exit(f"this needs: pip install 'siglip-jax[{target.chip.platform}]'")
    print(f"{target.count} × {target.chip.kind}, JAX {jax.__version__}, in MiB on each device.")
    tables.header("Config", "State and batch", "Step", "Evaluation", *OPERATIONS)
    for name, changes in RUNS:
        needs = dry_run(load_config(name, changes), target)
        title = " ".join([name, *(f"--{key} {value}" for key, value in changes.items())])
        if needs.compiled is None:
            tables.row(f"`{title}`", needs.refusal)
            continue
        step, evaluation, transfers = needs.compiled
        moved = [
            sum(made.bytes * count for made, count in transfers.items() if made.operation == kind)
            for kind in OPERATIONS
        ]
        sizes = needs.resident_bytes, step, evaluation, *moved
        tables.row(f"`{title}`", *(f"{size / 2**20:,.0f}" for size in sizes))


if __name__ == "__main__":
    main()
