"""Tell which files beside a folder's pictures are captions, and which are notes or boxes."""

import contextlib
from collections.abc import Iterator, Sequence

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import captions, files
from siglip_jax.errors import UserError

USUAL_BYTES = 1 << 12
PROBE = 16  # files of a kind that are read to learn what the kind holds
FEW_NOTES = 3


def caption_files(
    folder: str, pictures: Sequence[str], beside: Sequence[str], options: SourceOptions
) -> tuple[Sequence[str | None], list[str]]:
    """Each picture's caption file, and the text files that hold YOLO's boxes instead."""
    suffixes = captions.caption_suffixes(options)
    others = [file for file in beside if files.suffix(file) in (*suffixes, "json")]
    texts, jsons = files_of(pictures, others, suffixes), files_of(pictures, others, ["json"])
    found, boxes = list(filter(None, texts)), []
    if _asked_for(found, options):
        return texts, []
    if _hold_boxes(folder, found):
        texts, found, boxes = [None] * len(pictures), [], found
    # Most JSON beside a picture holds something else, such as boxes or a camera's settings.
    described = list(filter(None, jsons))
    probed = _probe(folder, described if 3 * len(found) <= len(described) else [])
    in_json = any(captions.json_captions(content, options) for content in probed)
    return jsons if in_json else texts, boxes


def are_notes(
    folder: str,
    found: Sequence[str],
    pictures: int,
    classes: int,
    options: SourceOptions,
    needs_texts: bool,
) -> bool:
    """Whether the caption files `found` among class folders are mere remarks."""
    if _asked_for(found, options) or len(found) == pictures:
        return False
    if len(found) <= max(1, pictures // 100, min(max(classes, FEW_NOTES), pictures // 3)):
        return True
    if 2 * len(found) >= pictures:
        return False
    if needs_texts and not options.class_names:
        kind = files.suffix(found[0])
        choice = "caption" if kind == "json" else kind
        raise UserError(
            f"{folder}: only {len(found):,} of {pictures:,} pictures have a .{kind} file: set "
            f"text_column to {choice} if those are captions, "
            "or class_names if the folders are classes"
        )
    return bool(options.class_names)


def _asked_for(found: Sequence[str], options: SourceOptions) -> bool:
    kinds = (captions.caption_suffixes(options)[0], "json")
    return bool(options.text_column) and any(files.suffix(file) in kinds for file in found)


def files_of(
    pictures: Sequence[str], others: Sequence[str], suffixes: Sequence[str]
) -> list[str | None]:
    """For each `a.jpg`, `a.txt` or `a.jpg.txt`, with the first of `suffixes` that is there."""
    by_stem = {
        file.rpartition(".")[0]: file
        for suffix in reversed(suffixes)
        for file in others
        if files.suffix(file) == suffix
    }
    if not by_stem:
        return [None] * len(pictures)
    return [by_stem.get(path.rpartition(".")[0]) or by_stem.get(path) for path in pictures]


def _hold_boxes(folder: str, found: Sequence[str]) -> bool:
    """The first real caption decides. A picture with nothing in it has an empty file."""
    verdicts = map(captions.are_boxes, filter(bytes.strip, _probe(folder, found)))
    return next(verdicts, False) and all(verdicts)


def _probe(folder: str, found: Sequence[str]) -> Iterator[bytes]:
    """The contents of a few files, from all parts of the list."""
    for file in found[:: len(found) // PROBE + 1]:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            yield read_start(f"{folder}/{file}")


def read_start(path: str) -> bytes:
    """Enough to tell that a caption file is too long."""
    with files.open_binary(path) as file:
        start = file.read(USUAL_BYTES)  # Asking for the most would allocate it for every caption.
        return start + file.read(captions.MAX_CAPTION_BYTES) if len(start) == USUAL_BYTES else start
