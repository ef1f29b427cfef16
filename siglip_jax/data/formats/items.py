"""The items of a dataset in memory: their fields, and each field as a `Record` holds it."""

import math
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from siglip_jax.data.images import Array, BadImage, load_image
from siglip_jax.data.records import Picture, clean_captions
from siglip_jax.storage import absolute, is_remote

# A picture from `Image.open` reads its file at its first use, which two threads must not both do.
_PICTURE_LOCKS = [threading.Lock() for _ in range(61)]


def field_names(item: Any) -> list[str]:
    """Keys or attributes. A tuple is (image, text) or (image, label); later fields go by number."""
    if isinstance(item, Mapping):
        return [key for key in item if isinstance(key, str)]
    if isinstance(item, tuple | list) and not hasattr(item, "_fields"):
        is_label = len(item) > 1 and isinstance(_plain(item[1]), int)
        return ["image", "label" if is_label else "text", *map(str, range(3, 10))][: len(item)]
    if isinstance(item, str | bytes | os.PathLike | Image.Image | Array):
        return []
    return [name for name in dir(item) if name[0] != "_" and not callable(getattr(item, name, 0))]


def field(item: Any, name: str | None) -> Any:
    """None if the item lacks it."""
    if name is None:
        return None
    if isinstance(item, Mapping):
        return item.get(name)
    if isinstance(item, tuple | list) and not hasattr(item, "_fields"):
        number = int(name) if name.isdecimal() else {"image": 1, "text": 2, "label": 2}.get(name, 0)
        return item[number - 1] if 0 < number <= len(item) else None
    return getattr(item, name, None)


def as_picture(value: Any, root: str | None) -> Picture:
    """A relative path starts at `root`, or else in the current folder."""
    if isinstance(value, Mapping):  # as Hugging Face stores a picture
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike):
        path = os.fspath(value)
        return path if is_remote(path) else absolute(os.path.join(root or "", path))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image | Array) or (value and isinstance(value, list)):
        return Unencoded(value)
    return BadImage("no image" if value is None else f"a {type(value).__name__} is no picture")


def as_captions(value: Any) -> tuple[str, ...] | None:
    """None if the value is neither a string, a list of strings nor a gap."""
    value = _plain(value)
    texts = list(map(_plain, value)) if isinstance(value, list | tuple) else [value]
    if not all(text is None or isinstance(text, str) for text in texts):
        return None
    return clean_captions(text and text.encode(errors="replace").decode() for text in texts)


def as_label(value: Any) -> str | None:
    value = _plain(value)
    return str(value).strip() or None if isinstance(value, str | int | float) else None


class Unencoded:
    """A PIL image or an array. It is encoded only when it is read, or sent to a worker."""

    def __init__(self, image: Any):
        self._image = image

    def __call__(self) -> bytes:
        """As a PPM, which is a header and the pixels as they are."""
        image = self._image
        try:
            image = np.array(image) if isinstance(image, list) else image
        except ValueError:
            raise BadImage("a list of uneven rows is no picture") from None
        with _PICTURE_LOCKS[id(image) % len(_PICTURE_LOCKS)]:
            picture = load_image(image)
        return b"P6 %d %d 255\n" % picture.size + picture.tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling a PIL image would lose part of what says how to show it."""
        try:
            return bytes, (self(),)
        except BadImage as error:
            return BadImage, (error.reason,)


def _plain(value: Any) -> Any:
    """Python's own types for those of NumPy and PyTorch, text for bytes, and None for NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if isinstance(value, float) and math.isnan(value) else value
