"""`siglip export`: write a model in another format."""

import argparse


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, or any model that loads")
    parser.add_argument(
        "--format", required=True, choices=["hf"], help="hf: a folder that transformers opens"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    args = parser.parse_args(argv)

    from siglip_jax.checkpoints.formats import read_model
    from siglip_jax.checkpoints.hf import export_hf

    export_hf(*read_model(args.model), args.out)
    print(f"Wrote {args.out}")
