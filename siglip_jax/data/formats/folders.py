"""Folders of pictures: with `.txt` files beside them, in a sub-folder for each class, or bare."""

import os
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.files import open_text
from siglip_jax.data.formats.tables import LabelledTable, Table
from siglip_jax.data.records import Record, Source, clean_captions


def open_pictures(
    folder: str, pictures: Sequence[str], files: Iterable[str], options: SourceOptions
) -> Source:
    """`pictures` lie below `folder`; their captions are looked for among `files`."""
    pictures = [path.removeprefix(f"{folder}/") for path in pictures]
    files = [path.removeprefix(f"{folder}/") for path in files]
    texts = {file[:-4]: file for file in files if file.lower().endswith(".txt")}
    beside = [texts.get(os.path.splitext(path)[0]) or texts.get(path) for path in pictures]
    classes = [path.partition("/")[0] if "/" in path else "" for path in pictures]
    names = set(classes) - {""}
    numbered = all(map(str.isdecimal, names)) and not options.class_names  # years, say
    if any(beside) or len(names) < 2 or numbered:
        return CaptionFiles(folder, options, _chunks(pictures, beside), folder)
    return LabelledTable(folder, options, _chunks(pictures, classes), folder)


class CaptionFiles(Table):
    """The second column names the file that holds the caption, which is read when it is needed."""

    text_sample = Source.text_sample

    def signature(self) -> Iterator[bytes]:
        yield from super().signature()
        yield from Source.signature(self)

    def _record(self, index: int) -> Record:
        record = super()._record(index)
        if record.texts:
            with open_text(os.path.join(self.root, record.texts[0]), self.options.encoding) as file:
                record.texts = clean_captions(file.read())
        else:
            record.why_no_text = "no .txt file beside the image"
        return record


def _chunks(pictures: Sequence[str], texts: Sequence[str | None]) -> list[pa.Table]:
    return [pa.table({"image": pictures, "text": pa.array(texts, pa.string())})]
