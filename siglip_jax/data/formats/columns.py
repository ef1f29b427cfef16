"""Find the image column, and the caption or label column, by their names or numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.files import IMAGE_SUFFIXES
from siglip_jax.errors import UserError

# Compared without case, spaces or punctuation.
USUAL_NAMES = {
    "image_column": "image images img jpg png picture photo file filename filepath path "
    "imagefile imagefilename imagename imagepath imgpath",
    "text_column": "caption captions text texts txt title description sentence sentences alt "
    "alttext prompt comment",
    "label_column": "label class classname category",
}
SPLIT_NAMES = ("split", "datasplit", "subset", "partition", "set", "dataset", "usage")  # best first
CONVERSATION_NAMES = ("conversations", "conversation", "messages")
# How a cell that names a picture ends. Flickr numbers each picture's captions: `1.jpg#0`.
PICTURE_ENDING = rf"\.(?i:{'|'.join(sorted(IMAGE_SUFFIXES))})(?:#\d+)?"


class Columns(NamedTuple):
    image: str
    text: str  # the captions, or the labels
    labelled: bool

    def describe(self) -> str:
        role = "labels" if self.labelled else "captions"
        return f"pictures in {self.image!r:.60} and {role} in {self.text!r:.60}"


def find_columns(names: Sequence[str], options: SourceOptions, source: str) -> Columns:
    image, text, labelled = find_positions(names, options, source)
    return Columns(names[image], names[text], labelled)


def find_positions(
    names: Sequence[str], options: SourceOptions, source: str, *, numbers: bool = True
) -> tuple[int, int, bool]:
    """Where the pictures and the texts are, and whether those are labels. Captions come first."""

    def find(option: str) -> int | None:
        return find_position(names, option, getattr(options, option), source, numbers=numbers)

    image = find("image_column")
    captions = None if options.label_column else find("text_column")
    text = find("label_column") if captions is None else captions
    if image is None or text is None:
        raise UserError(f"{source}: {_what_is_missing(names, has_image=image is not None)}")
    if image == text:
        raise UserError(f"{source}: {names[image]!r:.60} cannot hold both pictures and texts")
    return image, text, captions is None


def find_position(
    names: Sequence[str], option: str, given: str | None, source: str, *, numbers: bool = True
) -> int | None:
    """The column with the `given` name or else number, or with a usual name. Two are an error."""
    if given and names.count(given) == 1:
        return names.index(given)
    if given and numbers and (position := by_number(given, len(names))) is not None:
        return position
    wanted = [_plain(given)] if given else USUAL_NAMES[option].split()
    matches = [position for position, name in enumerate(names) if _plain(name) in wanted]
    if len(matches) > 1:
        fitting = [names[position] for position in matches]
        one = "one" if len(set(fitting)) == len(fitting) else f"a number, such as {matches[0] + 1}"
        raise UserError(f"{source}: columns {listed(fitting)} all fit: set {option} to {one}")
    if given and not matches:
        raise UserError(f"{source}: {option} is {given!r}, but found {listed(names)}")
    return matches[0] if matches else None


def find_split(names: Sequence[str], taken: Sequence[int]) -> int | None:
    """The column whose name says that it may hold each row's split."""
    free = {_plain(name): n for n, name in enumerate(names) if n not in taken}
    return next((free[name] for name in SPLIT_NAMES if name in free), None)


def split_key(names: Sequence[str], columns: Columns) -> str | None:
    position = find_split(names, [n for n, name in enumerate(names) if name in columns[:2]])
    return None if position is None else names[position]


def by_number(given: str, width: int) -> int | None:
    """Columns are numbered from 1."""
    return int(given) - 1 if re.fullmatch(r"\d{1,9}", given) and 1 <= int(given) <= width else None


def is_usual(name: str) -> bool:
    return any(_plain(name) in names.split() for names in USUAL_NAMES.values())


def names_picture(cell: str) -> bool:
    return bool(re.search(rf"{PICTURE_ENDING}\Z", cell.rstrip()[-30:]))


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30]) or "nothing"


def _what_is_missing(names: Sequence[str], has_image: bool) -> str:
    if sum(map(bool, names)) < 2:
        return (
            f"found only {listed(list(filter(None, names)))}, but a table needs a column of "
            "pictures and one of captions or labels; for pictures alone, name their folder"
        )
    if not has_image:
        return f"no image column among {listed(names)}: set image_column"
    if set(names) & set(CONVERSATION_NAMES):
        return (
            "conversations are read only from JSON: save the rows as .jsonl, with pictures' paths"
        )
    return f"no caption column among {listed(names)}: set text_column, or label_column for classes"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:200].casefold())
