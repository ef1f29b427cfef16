"""Find the image column, and the caption or label column, by their names or numbers."""

import contextlib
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
    negative: str | None = None  # the hard negatives
    split: str | None = None  # may name each row's split
    names: Sequence[str] = ()  # all of the source's columns

    @property
    def used(self) -> list[str]:
        """The columns that make a record."""
        return [self.image, self.text, *([self.negative] if self.negative else [])]

    def describe(self) -> str:
        image, text, *more = (f"column {c}" if c.isdecimal() else f"{c!r:.60}" for c in self.used)
        words = f"pictures in {image} and {'labels' if self.labelled else 'captions'} in {text}"
        return words + (f" (hard negatives in {more[0]})" if more else "")


class Positions(NamedTuple):
    """As `Columns`, counted from 0."""

    image: int
    text: int
    labelled: bool
    negative: int | None = None
    split: int | None = None

    def named(self, names: Sequence[str]) -> Columns:
        negative, split = (None if n is None else names[n] for n in (self.negative, self.split))
        return Columns(names[self.image], names[self.text], self.labelled, negative, split, names)


def find_columns(names: Sequence[str], options: SourceOptions, source: str) -> Columns:
    return find_positions(names, options, source).named(names)


def find_positions(
    names: Sequence[str], options: SourceOptions, source: str, *, numbers: bool = True
) -> Positions:
    """Captions are preferred to labels. A source may lack the negatives that another one has."""
    negative = None
    if options.negative_column:
        with contextlib.suppress(UserError):
            negative = find_position(names, "negative_column", options.negative_column, source)
    others = ["" if n == negative else name for n, name in enumerate(names)]

    def find(option: str) -> int | None:
        return find_position(others, option, getattr(options, option), source, numbers=numbers)

    image = find("image_column")
    captions = None if options.label_column else find("text_column")
    text = find("label_column") if captions is None else captions
    if image is None or text is None:
        raise UserError(f"{source}: {_what_is_missing(names, has_image=image is not None)}")
    if image == text:
        raise UserError(f"{source}: {names[image]!r:.60} cannot hold both pictures and texts")
    if negative in (image, text):
        raise UserError(f"{source}: negative_column must name a column of its own")
    return Positions(image, text, captions is None, negative, find_split(others, image, text))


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


def find_split(names: Sequence[str], *taken: int) -> int | None:
    """The column whose name says that it may hold each row's split."""
    free = {_plain(name): n for n, name in enumerate(names) if n not in taken}
    return next((free[name] for name in SPLIT_NAMES if name in free), None)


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
