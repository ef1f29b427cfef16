"""Find the image column, and the caption or label column, by their names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from siglip_jax.data.config import SourceOptions
from siglip_jax.errors import UserError

# Compared without case, spaces or punctuation.
USUAL_NAMES = {
    "image_column": "image images img jpg png picture photo file filename filepath path "
    "imagefile imagefilename imagename imagepath imgpath",
    "text_column": "caption captions text texts txt title description sentence sentences alt "
    "alttext prompt comment",
    "label_column": "label class classname category",
}


class Columns(NamedTuple):
    image: str
    text: str  # the captions, or the labels
    labelled: bool


def find_columns(names: Sequence[str], options: SourceOptions, source: str) -> Columns:
    """Captions are preferred to labels. Two candidates for one role are an error."""

    def find(option: str) -> str | None:
        given = getattr(options, option)
        if given and names.count(given) == 1:
            return given
        wanted = [_plain(given)] if given else USUAL_NAMES[option].split()
        matches = [name for name in names if _plain(name) in wanted]
        if len(matches) > 1:
            raise UserError(f"{source}: columns {_listed(matches)} all fit: set {option} to one")
        if given and not matches:
            raise UserError(f"{source}: {option} is {given!r}, but found {_listed(names)}")
        return matches[0] if matches else None

    image = find("image_column")
    captions = None if options.label_column else find("text_column")
    text = captions or find("label_column")
    if not image or not text:
        what, option = ("caption", "text_column") if image else ("image", "image_column")
        raise UserError(f"{source}: no {what} column among {_listed(names)}: set {option}")
    return Columns(image, text, labelled=captions is None)


def is_usual(name: str) -> bool:
    return any(_plain(name) in names.split() for names in USUAL_NAMES.values())


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:30]) or "nothing"
