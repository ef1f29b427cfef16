"""The exports that benchmarks compare. They can share a folder, so that each is made once."""

import contextlib
import tempfile
from pathlib import Path

from timing import siglip

EMOJI = "datasets/emoji/pairs.csv"
KINDS = ("onnx", "onnx-int8", "stablehlo")


def add_export_options(parser):
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--calibration", default=EMOJI, metavar="SOURCE")
    parser.add_argument(
        "--exports",
        metavar="DIR",
        help=f"holds this model's {', '.join(KINDS)}; missing ones are made there and kept",
    )


@contextlib.contextmanager
def ready_exports(args):
    """Yields the folder of each kind."""
    with tempfile.TemporaryDirectory() as temporary:
        folders = {kind: Path(args.exports or temporary, kind) for kind in KINDS}
        for kind, folder in folders.items():
            if not folder.exists():
                format, _, int8 = kind.partition("-")
                flags = ["--int8", "--calibration", args.calibration] if int8 else []
                siglip("export", args.model, *flags, format=format, out=folder)
        yield folders
