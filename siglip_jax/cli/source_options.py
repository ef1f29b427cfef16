"""The options of every command that takes a SOURCE."""

import argparse
import dataclasses
import re

from siglip_jax.data.config import SourceOptions

HELP = {
    "image_column": "the name or number (from 1) of the column of pictures or paths",
    "text_column": "the column of captions",
    "label_column": "the column of class labels, to use instead of captions",
    "image_root": "the folder that relative paths start from (default: found near the table)",
    "encoding": "of tables and caption files (default: utf-8)",
    "tfds_dir": "where tfds:NAME is prepared (default: $TFDS_DATA_DIR or ~/tensorflow_datasets)",
}


def add_source_options(parser: argparse.ArgumentParser, *, negatives: bool = False) -> None:
    group = parser.add_argument_group("reading the source")
    for name, summary in HELP.items():
        group.add_argument(f"--{name}", metavar=name.rpartition("_")[2].upper(), help=summary)
    if negatives:
        group.add_argument("--negative_column", metavar="COLUMN", help="of hard-negative captions")
    group.add_argument(
        "--templates",
        nargs="+",
        metavar="TEXT",
        help="captions for classes, with {} for the name (default: 'a photo of a {}.')",
    )
    group.add_argument(
        "--class_names", nargs="+", metavar="NAME", help="in label order, or each as LABEL=NAME"
    )
    # Before Python 3.14, argparse would take `-1=cat` for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def source_options(args: argparse.Namespace) -> SourceOptions:
    values = {one.name: getattr(args, one.name, None) for one in dataclasses.fields(SourceOptions)}
    return SourceOptions(**{name: value for name, value in values.items() if value is not None})
