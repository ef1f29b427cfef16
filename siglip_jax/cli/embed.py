"""`siglip embed`: store the embeddings of a source in an index."""

import argparse
import json

from siglip_jax.cli.feedback import progress_bar, warn
from siglip_jax.cli.source_options import add_source_options, source_options


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a model's folder")
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder of pictures, a .txt file of lines, or any source"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, or an index")
    parser.add_argument("--texts", action="store_true", help="embed captions, not pictures")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    add_source_options(parser)
    args = parser.parse_args(argv)

    from siglip_jax.deploy.contents import open_contents
    from siglip_jax.deploy.embed import update_index
    from siglip_jax.deploy.index import Header, write_index
    from siglip_jax.deploy.pinned_model import lasting_name
    from siglip_jax.inference import load
    from siglip_jax.inference.compilation_cache import enable_compilation_cache

    enable_compilation_cache()
    contents = open_contents(args.source, source_options(args), texts=args.texts)
    model = load(args.model)
    name = lasting_name(args.model)
    with (
        write_index(args.out, Header(contents.kind, name, model.fingerprint)) as index,
        progress_bar("Embedding", contents.size) as advance,
    ):
        update = update_index(index, model, contents, advance)

    if update.skipped.count:
        warn(f"Skipped {update.skipped.summary()}")
    if args.json:
        print(json.dumps(vars(update) | {"skipped": update.skipped.count}, indent=2))
    else:
        print(
            f"{args.out} holds {update.items:,} {contents.kind} of {contents.name}: "
            f"{update.embedded:,} embedded now, {update.removed:,} removed, "
            f"{update.skipped.count:,} skipped"
        )
