"""The files that hold one picture's caption, beside it in a folder or in a tar."""

import json
import re

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import files
from siglip_jax.data.records import clean_captions

MAX_CAPTION_BYTES = 1 << 20
TOO_LONG = "caption file above 1 MiB"
YOLO_LINE = re.compile(rb"\s*\d+(?:\s+[\d.e-]+){4,}\s*")  # a class, and a box or an outline


def caption_suffixes(options: SourceOptions) -> list[str]:
    """In order of preference. `text_column` may name one."""
    chosen = [options.text_column.lower().lstrip(".")] if options.text_column else []
    return [*chosen, *files.CAPTION_SUFFIXES]


def text_of(name: str, content: bytes, options: SourceOptions) -> str:
    with files.decoding(name, options.encoding):
        return content.decode(files.without_bom(options.encoding))


def are_boxes(content: bytes) -> bool:
    return all(YOLO_LINE.fullmatch(line) for line in content.splitlines() if line.strip())


def json_captions(content: bytes, options: SourceOptions) -> tuple[str, ...] | None:
    """None if the key is absent, or holds no text."""
    return _json_texts(content, options.text_column or "caption")


def json_negatives(content: bytes, options: SourceOptions) -> tuple[str, ...]:
    return _json_texts(content, options.negative_column) or () if options.negative_column else ()


def _json_texts(content: bytes, key: str) -> tuple[str, ...] | None:
    try:
        return clean_captions(json.loads(content)[key])
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return None
