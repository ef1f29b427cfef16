"""`siglip classify`: match images against labels."""

import argparse
import json

from siglip_jax.cli.feedback import printable
from siglip_jax.errors import UserError
from siglip_jax.models.config import DTYPES


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a model's folder")
    parser.add_argument("images", metavar="IMAGE", nargs="+")
    parser.add_argument("--labels", metavar="LABEL", nargs="+", required=True)
    parser.add_argument(
        "--template", default="{}", help="the prompt around each label, such as 'a photo of a {}'"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args(argv)
    if "{}" not in args.template:
        raise UserError("--template needs a {} where the label goes")

    from siglip_jax.inference import load
    from siglip_jax.inference.classify import classify
    from siglip_jax.inference.compilation_cache import enable_compilation_cache

    enable_compilation_cache()
    labels = list(dict.fromkeys(args.labels))  # a repeat would halve its softmax probability
    ranked = classify(load(args.model, dtype=args.dtype), args.images, labels, args.template)
    results = zip(args.images, ranked, strict=True)
    if args.json:
        rows = [
            {"image": image, "labels": [match._asdict() for match in matches]}
            for image, matches in results
        ]
        print(json.dumps(rows, indent=2))
        return
    for image, matches in results:
        print(f"{printable(image)}\n  sigmoid  softmax  label")
        for match in matches:
            print(f"  {match.sigmoid:7.2%}  {match.softmax:7.2%}  {printable(match.label)}")
    print("\nsigmoid: that the pair matches, by itself. softmax: if exactly one label is right.")
