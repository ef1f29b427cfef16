"""`siglip eval`: score a model on zero-shot classification and retrieval."""

import argparse
import dataclasses
import json

from siglip_jax.cli.feedback import positive, progress_bar, warn
from siglip_jax.cli.source_options import add_source_options


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a run folder or an export")
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="default: the config's")
    parser.add_argument("--config", help="imagenet, coco, flickr30k, or a YAML file")
    parser.add_argument("--limit", type=positive, metavar="N", help="only N records")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add_source_options(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.source and not args.config:
        parser.error("give a SOURCE or a --config")

    from siglip_jax.data.subsets import limited
    from siglip_jax.evaluation.config import EvalConfig, read_eval_config
    from siglip_jax.evaluation.evaluate import evaluate
    from siglip_jax.evaluation.scores import caution
    from siglip_jax.inference import load
    from siglip_jax.inference.compilation_cache import enable_compilation_cache
    from siglip_jax.train.folder.own_data import division_of, is_own_source

    enable_compilation_cache()
    config = read_eval_config(args.config) if args.config else EvalConfig()
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(config)}
    config = dataclasses.replace(config, **{key: value for key, value in given.items() if value})
    source = config.open()
    model = load(args.model)
    total = min(filter(None, [source.size, args.limit]), default=None)
    with progress_bar("Evaluating", total) as advance:
        evaluation = evaluate(
            model,
            limited(source, args.limit),
            limit=args.limit,
            samples=False,
            advance=advance,
            division=division_of(args.model),
        )

    scores = evaluation.scores
    if is_own_source(args.model, source):
        scores["held_out"] = False
    if doubt := caution(scores):
        warn(doubt)
    if evaluation.skipped.count:
        warn(f"Skipped {evaluation.skipped.summary()}")
    if config.images not in (None, scores["images"]):
        warn(f"Scored {scores['images']:,} images, but {args.config} has {config.images:,}.")
    if args.json:
        print(json.dumps(scores, indent=2))
    else:
        _print_table(source.name, scores)


def _print_table(source: str, scores: dict[str, float]) -> None:
    import rich
    from rich.table import Column, Table

    from siglip_jax.evaluation.scores import COUNTS, SCORES

    print(f"{source}:", ", ".join(f"{scores[name]:,} {name}" for name in COUNTS))
    table = Table(Column(), Column(justify="right"), show_header=False)
    for key, name in SCORES.items():
        if key in scores:
            table.add_row(name, f"{scores[key]:.2%}")
    rich.print(table)
