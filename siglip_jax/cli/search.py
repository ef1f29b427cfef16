"""`siglip search`: search an index by text or by image."""

import argparse
import json

from siglip_jax.cli.feedback import positive, printable
from siglip_jax.errors import UserError


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("index", metavar="DIR", help="a folder that `siglip embed` wrote")
    parser.add_argument("query", metavar="QUERY", nargs="?", help="a text, or a picture's path")
    parser.add_argument("--text", help="instead of QUERY: a text, even if it ends in .jpg")
    parser.add_argument("--image", metavar="FILE", help="instead of QUERY: a picture of any name")
    parser.add_argument("-k", "--top", type=positive, default=10, help="results (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--sheet", metavar="FILE.html", help="write them as a contact sheet too")
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    args = parser.parse_intermixed_args(argv)
    given = [query for query in (args.query, args.text, args.image) if query is not None]
    if len(given) != 1 or not given[0].strip():
        parser.error("give one QUERY, --text or --image")
    (query,) = given

    from siglip_jax.data.contact_sheet import check_sheet_path, write_contact_sheet
    from siglip_jax.data.formats.files import IMAGE_SUFFIXES, suffix
    from siglip_jax.deploy.index import read_index
    from siglip_jax.deploy.pinned_model import load_pinned
    from siglip_jax.deploy.search import nearest
    from siglip_jax.inference.compilation_cache import enable_compilation_cache

    if args.sheet:
        check_sheet_path(args.sheet)
    enable_compilation_cache()
    by_image = args.image or (args.query and "." in query and suffix(query) in IMAGE_SUFFIXES)
    with read_index(args.index) as index:
        of_images = index.header.kind == "images"
        if args.sheet and not of_images:
            raise UserError(f"{args.index} holds texts, so it has no pictures for --sheet")
        name = args.model or index.header.model
        model = load_pinned(name, index.header.fingerprint, "index", "siglip embed")
        embed = model.embed_images if by_image else model.embed_texts
        hits = nearest(index, embed([query])[0], args.top)
        if args.sheet:
            tiles = [
                (index.thumbnail(hit.digest), [f"{hit.similarity:.3f} {hit.text or ''}", hit.name])
                for hit in hits
            ]
            write_contact_sheet(args.sheet, query, tiles)

    if args.json:
        rows = [{"name": hit.name, "text": hit.text, "similarity": hit.similarity} for hit in hits]
        print(json.dumps(rows, indent=2))
        return
    for hit in hits:
        columns = (hit.name, hit.text) if of_images else (hit.text, hit.name)
        print(f"{hit.similarity:6.3f}", *map(printable, filter(None, columns)), sep="  ")
