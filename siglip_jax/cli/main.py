"""Dispatch to a sub-command, and turn users' mistakes into one line."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from siglip_jax.cli.failure import INTERRUPTED, report_failure
from siglip_jax.cli.feedback import show_progress_messages
from siglip_jax.processes.interrupts import was_interrupted

# Each is a module beside this one with `main(parser, argv)`, imported only when it is called.
COMMANDS = {
    "train": "train or fine-tune a model from a config",
    "ablate": "train variants of a config, and compare them",
    "eval": "score a model on zero-shot classification and retrieval",
    "classify": "match images against labels",
    "embed": "store the embeddings of a source in an index",
    "search": "search an index by text or by image",
    "drift": "check whether new pairs still look like a reference sample",
    "data": "check a source of image-text pairs",
    "export": "write a model in another format",
}


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import, and no command needs it

        print(f"siglip {version('siglip-jax')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="siglip", description="Image-text models in JAX.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for captions that it cannot encode
    name = parser.parse_args(argv[:1]).command
    try:
        command = importlib.import_module(f"siglip_jax.cli.{name}")
        with show_progress_messages():
            return command.main(commands.choices[name], argv[1:]) or 0
    except Exception as error:
        return INTERRUPTED if was_interrupted() else report_failure(name, error)
    except KeyboardInterrupt:
        return INTERRUPTED
