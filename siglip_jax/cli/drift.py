"""`siglip drift`: store a reference sample of pairs, and check new pairs against it."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from siglip_jax.cli.feedback import positive, printable, progress_bar, warn
from siglip_jax.cli.source_options import add_source_options, source_options
from siglip_jax.errors import require
from siglip_jax.processes.signals import cleaning_up_if_terminated

if TYPE_CHECKING:
    from siglip_jax.data.division import Division
    from siglip_jax.data.records import Source
    from siglip_jax.deploy.drift.sample import SampledSource
    from siglip_jax.inference import Model

DRIFT_STATUS = 3


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    fit = actions.add_parser("fit", help="store a reference", allow_abbrev=False)
    fit.set_defaults(act=_fit)
    fit.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a model's folder")
    fit.add_argument("source", metavar="SOURCE", help="good pairs that the model did not train on")
    fit.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    check = actions.add_parser(
        "check",
        help="compare new pairs with a reference",
        epilog=f"Exits with {DRIFT_STATUS} if there is drift, and with 0 if there is none.",
        allow_abbrev=False,
    )
    check.set_defaults(act=_check)
    check.add_argument("reference", metavar="DIR", help="a folder that `siglip drift fit` wrote")
    check.add_argument("source", metavar="SOURCE", help="the new pairs")
    check.add_argument(
        "--report", metavar="FILE.html", help="where to draw it (default: DIR/report.html)"
    )
    check.add_argument("--model", help="where the reference's model is now, if it has moved")
    check.add_argument(
        "--level", type=float, default=0.01, help="the chance of a false alarm (default: 0.01)"
    )
    for action in (fit, check):
        action.add_argument(
            "--limit", type=positive, default=2000, help="records to sample (default: 2000)"
        )
        action.add_argument("--json", action="store_true", help="print the result as JSON")
        add_source_options(action)
    args = parser.parse_args(argv)

    from siglip_jax.deploy.drift.sample import MAX_PAIRS, MIN_PAIRS
    from siglip_jax.inference.compilation_cache import enable_compilation_cache

    require(
        MIN_PAIRS <= args.limit <= MAX_PAIRS, f"--limit must be from {MIN_PAIRS} to {MAX_PAIRS}"
    )
    enable_compilation_cache()
    return args.act(args)


def _fit(args: argparse.Namespace) -> int:
    from siglip_jax.data.sources import open_source
    from siglip_jax.deploy.drift.reference import Reference, write_reference
    from siglip_jax.deploy.output_folder import output_folder
    from siglip_jax.deploy.pinned_model import lasting_name
    from siglip_jax.inference import load

    with cleaning_up_if_terminated(), output_folder(args.out) as folder:
        source = open_source(args.source, source_options(args))
        source, division = _unseen_part(args.model, source)
        model = load(args.model)
        drawn = _sample(model, source, args.limit, division)
        name = lasting_name(args.model)
        write_reference(folder, Reference(name, model.fingerprint, source.name, drawn.sample))
    if args.json:
        counts = {"repeats": drawn.repeats, "skipped": drawn.skipped.count}
        print(json.dumps({"pairs": len(drawn.sample), **counts}, indent=2))
    else:
        print(printable(f"{args.out} holds {len(drawn.sample):,} pairs of {source.name}"))
    return 0


def _unseen_part(model: str, source: "Source") -> tuple["Source", "Division"]:
    """Of a run's own source, only the holdout will do. Elsewhere the division tells."""
    from siglip_jax.data.subsets import only
    from siglip_jax.deploy.drift.sample import MIN_PAIRS, trained_on_too_many
    from siglip_jax.train.folder.own_data import division_of, is_own_source
    from siglip_jax.train.folder.split_file import read_split_file

    division = division_of(model, [source])
    if not is_own_source(model, source):
        return source, division
    stored = read_split_file(model)
    held_out = division.removed[stored.trained_names.index(source.name) if stored else 0]
    if len(held_out) < MIN_PAIRS:
        raise trained_on_too_many(source.name)
    warn(f"The model has trained on this source: using the {len(held_out):,} held-out records")
    return only(source, held_out), division


def _check(args: argparse.Namespace) -> int:
    from siglip_jax.data.sources import open_source
    from siglip_jax.deploy.drift.findings import findings
    from siglip_jax.deploy.drift.reference import read_reference
    from siglip_jax.deploy.drift.report import DRIFT_REPORT, write_report
    from siglip_jax.deploy.drift.signals import MAX_LEVEL, MIN_LEVEL, compare
    from siglip_jax.deploy.pinned_model import load_pinned
    from siglip_jax.storage import Path
    from siglip_jax.storage.ownership import check_replaceable

    require(
        MIN_LEVEL <= args.level <= MAX_LEVEL, f"--level must be from {MIN_LEVEL} to {MAX_LEVEL}"
    )
    reference = read_reference(args.reference)
    report = Path(args.report or Path(args.reference) / "report.html")
    require(report.suffix.lower() in (".html", ".htm"), f"--report must end in .html: {report}")
    require(report.parent.takes_files(), f"there is no folder {report.parent}")
    check_replaceable(report, DRIFT_REPORT)
    source = open_source(args.source, source_options(args))
    name = args.model or reference.model
    model = load_pinned(name, reference.fingerprint, "reference", "siglip drift fit")
    new = _sample(model, source, args.limit)
    comparison = compare(reference.sample, new.sample, model.scale, model.bias, args.level)
    found = findings(reference, new, comparison)
    print(json.dumps(found, indent=2) if args.json else _described(found), flush=True)
    try:
        write_report(report, reference, new, comparison, found)
        warn(printable(f"Drawn in {report}"))
    except OSError as error:  # A read-only reference must not cost the exit code its meaning.
        warn(printable(f"Could not draw it in {report} ({error.strerror}); give another --report"))
    return DRIFT_STATUS if comparison.fired else 0


def _sample(
    model: "Model", source: "Source", limit: int, division: "Division | None" = None
) -> "SampledSource":
    from siglip_jax.deploy.drift.sample import sample_source

    with progress_bar("Embedding", source.size and min(limit, source.size)) as advance:
        drawn = sample_source(model, source, limit, advance, division)
    if drawn.trained_on:
        warn(f"Left out {drawn.trained_on:,} of the sampled records, which the model trained on")
    if drawn.skipped.count:
        warn(f"Skipped {drawn.skipped.summary()}")
    if drawn.repeats:
        warn(f"{drawn.repeats:,} of the sampled records repeat a picture, which counts once")
    return drawn


def _described(found: dict[str, Any]) -> str:
    from siglip_jax.deploy.drift.findings import HEADINGS, table_cells

    line = "{:<15}{:>10}{:>9}{:>9}{:>9}  {}".format
    counts = "{pairs:,} pairs against {reference_pairs:,}; the bias is for batches of {batch_size}"
    lines = [counts.format(**found), line(*HEADINGS, "")]
    lines += [
        line(*table_cells(name, figures), figures["suggests"] if name in found["fired"] else "")
        for name, figures in found["signals"].items()
    ]
    return "\n".join([*map(str.rstrip, lines), found["verdict"]])
