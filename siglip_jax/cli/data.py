"""siglip data SOURCE"""

import argparse
import dataclasses
import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any

from siglip_jax.cli.feedback import positive, progress_bar
from siglip_jax.cli.source_options import add_source_options, source_options

# The released models' length and vocabulary, for counting truncated captions without a model.
TEXT_LENGTH, VOCABULARY = 64, 32_000
IMAGE_SIZE = 224


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a table, a folder, shards or tfds:NAME")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--limit", type=positive, metavar="N", help="check only the first N records"
    )
    parser.add_argument("--model", help="use this model's tokenizer and, for --speed, its size")
    parser.add_argument("--sheet", metavar="FILE.html", help="write a contact sheet of a sample")
    speed = parser.add_argument_group("measuring speed")
    speed.add_argument(
        "--speed", action="store_true", help="instead, time how fast this host can feed training"
    )
    speed.add_argument("--seconds", type=positive, metavar="N", help="for how long (default: 10)")
    speed.add_argument("--image_size", type=positive, metavar="N", help="(default: 224)")
    speed.add_argument("--crop", type=float, metavar="FRACTION", help="as data.crop (default: 1)")
    speed.add_argument("--workers", type=int, metavar="N", help="(default: one for each core)")
    add_source_options(parser, negatives=True)
    args = parser.parse_args(argv)
    timing = ("seconds", "image_size", "crop", "workers")
    for name in ("limit", "sheet") if args.speed else timing:
        if getattr(args, name) is not None:
            parser.error(f"--{name} {'does not go with' if args.speed else 'needs'} --speed")

    from siglip_jax.data import contact_sheet
    from siglip_jax.data.batches import require_usable_pair
    from siglip_jax.data.check import check_records, reading_of
    from siglip_jax.data.config import DataConfig
    from siglip_jax.data.images import ImageSpec
    from siglip_jax.data.sources import open_quietly, open_source, sample_texts
    from siglip_jax.data.tokenizer import train_tokenizer

    warnings.filterwarnings("ignore", module="PIL")  # bad pictures are reported by name instead
    if args.sheet:
        contact_sheet.check_sheet_path(args.sheet)
    if args.json:
        source = open_source(args.source, source_options(args))
    else:
        source = open_quietly(args.source, source_options(args))
        print(source.describe(), flush=True)  # It may explain why there is no usable pair.
    require_usable_pair(source)
    if args.model:
        from siglip_jax.checkpoints.formats import read_spec

        spec = read_spec(args.model)
        tokenizer, image = spec.tokenizer, spec.image
    else:
        image = ImageSpec(IMAGE_SIZE)
        tokenizer = train_tokenizer(sample_texts(source, 20_000), VOCABULARY, TEXT_LENGTH)
    if args.speed:
        from siglip_jax.data.speed import measure_speed

        image = dataclasses.replace(image, size=args.image_size or image.size)
        config = DataConfig(crop=1.0 if args.crop is None else args.crop, workers=args.workers)
        found = measure_speed(source, config, image, tokenizer, args.seconds or 10)
        print(json.dumps(reading_of(source) | found, indent=2) if args.json else _speed(found))
        return
    total = min(filter(None, (source.size, args.limit)), default=None)
    with progress_bar("Checking", total) as advance:
        records = itertools.islice(source.records(), args.limit)
        summary, sample = check_records(records, source.class_names, tokenizer, advance)
    if args.json:
        print(json.dumps(reading_of(source) | summary, indent=2))
    else:
        print("\n".join(_lines(summary)))
    if args.sheet:
        tiles = ((record.read(), [*record.texts[:5], record.name]) for record in sample)
        contact_sheet.write_contact_sheet(args.sheet, args.source, tiles)


def _speed(found: dict[str, Any]) -> str:
    rate, workers = found["pairs_per_second"], found["workers"]
    cost = found["trainer_microseconds_per_pair"]
    line = f"This host can feed {rate:,.0f} pairs a second at {found['image_size']} px"
    if not workers:
        return f"{line}, without workers"
    return (
        f"{line}: {rate / workers:,.0f} from each of {workers} worker{'s' * (workers > 1)}\n"
        f"The training process spends {cost:.1f} µs of CPU on each pair, "
        f"so it can take at most {1e6 / cost:,.0f} a second"
    )


def _lines(found: dict[str, Any]) -> Iterator[str]:
    """Users' text is shown by `repr`, which escapes a terminal's control characters."""
    different = f"{found['pictures']:,} different pictures and {found['captions']:,} captions"
    yield f"{found['pairs']:,} usable pairs, of {different}"
    for example in found["examples"]:
        yield f"  {example['text']!r:.100}  {example['image']!r}"
    yield f"{found['skipped']:,} skipped"
    for reason, count in found["skipped_by_reason"].items():
        yield f"  {count:,} × {reason}"
        names = [one["image"] for one in found["skipped_records"] if one["reason"] == reason]
        yield from (f"    {name!r}" for name in names[:3])
    if classes := sorted(found["classes"].items(), key=lambda item: item[1]):
        yield f"{len(classes):,} classes"
        for which, (name, count) in (("smallest", classes[0]), ("largest", classes[-1])):
            yield f"  {which}: {count:,} × {name!r}"
    else:
        yield f"{found['repeated_captions']:,} captions repeat an earlier one"
        yield from (f"  {one['count']:,} × {one['text']!r:.100}" for one in found["most_repeated"])
    if negatives := found.get("negatives"):
        yield (
            f"{negatives['captions']:,} hard negatives for {negatives['records']:,} records; "
            f"{negatives['records_without']:,} records have none"
        )
        if same := negatives["same_as_caption"]:
            yield f"  {same:,} of them equal their record's own caption"
    yield f"{found['truncated_captions']:,} captions are cut at {found['text_length']} tokens"
    yield from (f"  {text!r:.100}" for text in found["truncated_examples"])
