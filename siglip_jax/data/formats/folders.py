"""Folders of pictures: with caption files beside them, in a sub-folder for each class, or bare."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence

import pyarrow as pa

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import captions, files, sidecars
from siglip_jax.data.formats.split_names import is_large_rest, split_folders
from siglip_jax.data.formats.tables import LabelledTable, Table
from siglip_jax.data.records import Record, Source, clean_captions

DATE = re.compile(r"(18|19|20)\d\d([01]\d([0-3]\d)?)?")  # 2024, 202403 or 20240315
TABLE = re.compile(r"(?i)[^/]*(caption|token)[^/]*\.(txt|json)|[^/]+\.(csv|tsv|jsonl|token|tar)")
BARE = "pictures without captions"


def open_pictures(
    folder: str,
    pictures: Sequence[str],
    beside: Sequence[str],
    options: SourceOptions,
    needs_texts: bool,
    known_classes: Callable[[], Collection[str]] = tuple,
) -> Source:
    """`pictures`, and the files `beside` them, are relative to `folder`.

    `known_classes` gives those of other splits, by which a lone sub-folder is seen to be a class.
    """
    texts, boxes = sidecars.caption_files(folder, pictures, beside, options)
    classes = class_folders(pictures, known_classes)
    names, notes = set(classes) - {""}, [text for text in texts if text]
    if not options.class_names and all(map(str.isdecimal, names)):
        numbered = names and all(len(name) >= 5 for name in names)
        downloaded = numbered and all(
            sidecars.files_of(pictures, beside, ["json"])
        )  # by img2dataset
        names = set() if downloaded or all(map(DATE.fullmatch, names)) else names
    source: Source
    if names and sidecars.are_notes(folder, notes, len(pictures), len(names), options, needs_texts):
        source = ClassFolders(folder, options, _chunks(pictures, classes), folder)
        source.ignored = tuple(f"the note {note!r}" for note in notes)
    else:
        source = CaptionFiles(folder, options, _chunks(pictures, texts), folder)
        kinds = " or ".join(sorted({f".{files.suffix(note)}" for note in notes}))
        source.layout = f"pictures with {kinds} files" if notes else BARE
        if not notes and (table := next(filter(TABLE.fullmatch, beside), None)):
            source.why_no_text += f" (if {table} holds the captions, name it as the source)"
    if boxes:
        source.ignored += (f"{len(boxes):,} files of boxes, such as {boxes[0]!r}",)
    return source


def class_folders(
    pictures: Sequence[str], known_classes: Callable[[], Collection[str]] = tuple
) -> list[str]:
    """Each picture's class, or "". Neither a split nor a folder that wraps the rest is one."""
    if folders := split_folders(pictures).values():
        found: dict[str, str] = {}
        for folder in folders:
            inside = [path for path in pictures if path.startswith(folder)]
            classes = class_folders([path[len(folder) :] for path in inside], found.values)
            found.update(zip(inside, classes, strict=True))
        if any(found.values()) or not is_large_rest(set(pictures) - found.keys(), len(found)):
            return [found.get(path, "") for path in pictures]
    while True:
        classes = [path.partition("/")[0] if "/" in path else "" for path in pictures]
        names = set(classes) - {""}
        if len(names) != 1 or not names.isdisjoint(known_classes()):
            return classes
        if DATE.fullmatch(names.pop()) or 2 * classes.count("") >= len(classes):
            return [""] * len(pictures)
        pictures = [path.partition("/")[2] for path in pictures]


class ClassFolders(LabelledTable):
    layout = "a folder for each class"
    are_names = True


class CaptionFiles(Table):
    """The second column names the file that holds the caption, which is read when it is needed."""

    text_sample = Source.text_sample
    why_no_text = "no .txt file beside the image"

    def has_negatives(self) -> bool:
        return Source.has_negatives(self)

    def signature(self) -> Iterator[bytes]:
        yield from super().signature()
        yield from Source.signature(self)

    def record(self, index: int) -> Record:
        record = super().record(index)
        if not record.texts:
            record.why_no_text = self.why_no_text
            return record
        path, record.texts = os.path.join(self.root, record.texts[0]), ()
        content = sidecars.read_start(path)
        if len(content) > captions.MAX_CAPTION_BYTES:
            record.why_no_text = captions.TOO_LONG
        elif files.suffix(path) == "json":
            record.texts = captions.json_captions(content, self.options) or ()
            record.negatives = captions.json_negatives(content, self.options)
        else:
            text = captions.text_of(path, content, self.options)
            record.texts = clean_captions(re.sub(r"\r\n?", "\n", text))
        return record


def _chunks(pictures: Sequence[str], texts: Sequence[str | None]) -> list[pa.Table]:
    return [pa.table({"image": pictures, "text": pa.array(texts, pa.string())})]
