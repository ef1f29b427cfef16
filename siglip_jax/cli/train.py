"""`siglip train CONFIG [--workdir DIR] [--any.config.key VALUE ...]`."""

import argparse
import logging
import os
import pathlib
from typing import Any

from siglip_jax.cli.dry_run import print_dry_run
from siglip_jax.cli.failure import report_failure
from siglip_jax.cli.feedback import printable
from siglip_jax.cli.overrides import parse_with_overrides
from siglip_jax.errors import require
from siglip_jax.shipped import CONFIGS, names_in


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    shipped = ", ".join(names_in(CONFIGS))
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or one of: {shipped}")
    parser.add_argument(
        "--workdir", metavar="DIR", help="by default runs/CONFIG; a run in it is resumed"
    )
    parser.add_argument("--dry_run", action="store_true", help="print what the run would need")
    parser.add_argument("--target", metavar="CHIP:COUNT", help="for --dry_run, such as h100:64")
    parser.add_argument("--print_config", action="store_true", help="print every key and value")
    parser.add_argument(
        "--accept_changes", action="store_true", help="resume although the data or a model changed"
    )
    own = "workdir", "dry_run", "target", "print_config", "accept_changes"
    args, overrides = parse_with_overrides(parser, argv, own)

    from siglip_jax.train.config_file import load_config, to_yaml

    config = load_config(args.config, overrides)
    if args.print_config:
        print(to_yaml(config), end="")
        return
    if args.target is not None:
        require(args.dry_run, "--target needs --dry_run; a run uses the devices at hand")
        print_dry_run(config, args.target)
        return
    if not (args.workdir or args.dry_run):
        from siglip_jax.train.folder.folder import default_workdir

        require(not config.cluster.has_several_hosts, "give the hosts a folder with --workdir DIR")
        args.workdir = default_workdir(config, pathlib.PurePath(args.config).stem)
        logging.getLogger(__name__).info("The run folder is %s", args.workdir)

    import jax

    from siglip_jax.inference.compilation_cache import enable_compilation_cache

    enable_compilation_cache(args.workdir, several_hosts=config.cluster.has_several_hosts)
    try:
        print_dry_run(config) if args.dry_run else _train(config, args.workdir, args.accept_changes)
    except Exception as error:
        if not jax.distributed.is_initialized():
            raise
        # An ordinary exit would wait for the other hosts, which may be waiting for this one.
        os._exit(report_failure("train", error))


def _train(config: Any, workdir: str, accept_changes: bool) -> None:
    from siglip_jax.evaluation.scores import by_source
    from siglip_jax.train.cluster import is_lead_host
    from siglip_jax.train.trainer import train

    step, scores, before = train(config, workdir, accept_changes=accept_changes)
    if not is_lead_host():
        return
    if scores is None:
        print(f"Stopped and saved at step {step}. The same command resumes.")
        return
    for source, own, earlier in by_source(scores, before):
        _print_scores(source, step, own, earlier)
    print(f"Report: {os.path.join(workdir, 'report.html')}")  # slurm.sbatch looks for this line.


def _print_scores(source: str, step: int, scores: dict[str, Any], before: dict[str, Any]) -> None:
    from siglip_jax.evaluation.scores import caution

    kind = "Held-out" if scores.get("held_out", True) else "Training-set"
    among = f"{scores['images']:,} images and {scores['captions']:,} captions"
    of_source = f" of {printable(source)}" if source else ""
    print(f"{kind} scores after {step} steps, among {among}{of_source}:")
    for name, score in scores.items():
        if isinstance(score, float):
            print(f"  {name:<18} {f'{before[name]:.3f} -> ' if name in before else ''}{score:.3f}")
    if doubt := caution(scores):
        print(f"  {doubt}")
