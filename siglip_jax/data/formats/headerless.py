"""Tell the columns of a table that has no header by what its first rows hold."""

import re
from collections.abc import Sequence

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.columns import Positions, by_number, names_picture
from siglip_jax.errors import UserError


def infer_positions(rows: Sequence[Sequence[str]], options: SourceOptions, path: str) -> Positions:
    """Where the pictures and the texts are, and whether those are labels. It never guesses."""
    columns = [
        [cell.strip() for cell in cells if cell.strip()] for cells in zip(*rows, strict=True)
    ]
    negative = by_number(options.negative_column or "", len(columns))
    filled = [n for n, cells in enumerate(columns) if cells and n != negative]

    def ask(advice: str, among: Sequence[int]) -> UserError:
        shown = ", ".join(f"{n + 1} holds {columns[n][0]!r:.40}" for n in among[:10])
        return UserError(f"{path} has no header, and column {shown}: {advice}")

    def given(option: str) -> list[int]:
        if not (value := getattr(options, option)):
            return []
        if (position := by_number(value, len(columns))) is None:
            raise ask(f"set {option} to a number from 1 to {len(columns)}, not {value!r}", filled)
        return [position]

    pictures = [n for n in filled if 2 * sum(map(names_picture, columns[n])) > len(columns[n])]
    images = given("image_column") or pictures
    if len(images) != 1:
        raise ask("set image_column to the number of the pictures' column", images or filled)
    (image,) = images
    if chosen := given("text_column") or given("label_column"):
        if chosen == images:
            raise UserError(f"{path}: column {image + 1} cannot hold both pictures and texts")
        return Positions(image, chosen[0], bool(options.label_column), negative)

    others = [n for n in filled if n != image and n not in pictures]
    if not others:
        raise UserError(f"{path} has no captions or labels; for pictures alone, name their folder")
    worded = [n for n in others if not all(map(_is_number, columns[n]))]
    is_flickr = bool(re.search(r"#\d+$", columns[image][0]))
    if len(others) == 1 and not is_flickr and (options.class_names or not worded):
        return Positions(image, others[0], True, negative)
    if len(worded) == 1 and (is_flickr or not _may_be_labels(columns[worded[0]])):
        return Positions(image, worded[0], False, negative)
    number = others[0] + 1 if len(others) == 1 else "a number"
    raise ask(f"set text_column to {number} for captions, or label_column for classes", others)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+(\.\d*)?", cell))


def _may_be_labels(cells: Sequence[str]) -> bool:
    """Single words, or short names that repeat. (A Chinese sentence has no spaces either.)"""
    if all(cell.isascii() and " " not in cell for cell in cells):
        return True
    return 2 * len(set(cells)) <= len(cells) and all(cell.count(" ") < 3 for cell in cells)
