"""`siglip ablate CONFIG --workdir DIR [--any.config.key VALUE ...]`."""

import argparse
import os

from siglip_jax.cli.feedback import positive, printable, warn
from siglip_jax.cli.overrides import parse_with_overrides
from siglip_jax.errors import UserError
from siglip_jax.shipped import ABLATIONS, names_in


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    shipped = ", ".join(names_in(ABLATIONS))
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of: {shipped}")
    parser.add_argument("--workdir", metavar="DIR", required=True, help="resumed if it has runs")
    parser.add_argument("--jobs", type=positive, default=1, help="how many jobs share the runs")
    parser.add_argument("--job", type=int, default=0, help="which of them this is, from 0")
    args, overrides = parse_with_overrides(parser, argv, ("workdir", "jobs", "job"))
    if not 0 <= args.job < args.jobs:
        raise UserError(f"--job must be at least 0 and below --jobs, which is {args.jobs}")

    from siglip_jax.ablation.ablate import ablate
    from siglip_jax.ablation.config import load_ablation
    from siglip_jax.ablation.report import cautions, summary

    results = ablate(load_ablation(args.config, overrides), args.workdir, args.job, args.jobs)
    table = [[printable(cell) for cell in row] for row in summary(results)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for caution in cautions(results):
        print(printable(caution))
    print(f"Report: {os.path.join(args.workdir, 'report.html')}")
    failed = [result for result in results if result.status.startswith("failed")]
    for result in failed:
        warn(printable(f"{result.variant}, seed {result.seed} {result.status}"))
    return int(bool(failed))
