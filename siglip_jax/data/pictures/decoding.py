"""From a picture's bytes to upright RGB, in bounded memory."""

from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, TiffImageFile

from siglip_jax.data.pictures import deep_colour
from siglip_jax.data.pictures.faults import BadImage
from siglip_jax.data.pictures.levels import from_array, is_deep, to_rgb
from siglip_jax.data.pictures.opening import open_picture
from siglip_jax.data.pictures.orientation import TRANSPOSES, orientation_of
from siglip_jax.data.pictures.repair import repair
from siglip_jax.workers.exclusive import one_at_a_time

# A picture of more pixels is decoded while no other such is, and is shrunk before it is handed on.
LARGE = 80_000_000
STRIP = 2**22  # pixels of a large picture that are converted at a time


def decode(encoded: bytes, min_side: int | None) -> Image.Image:
    try:
        return _decode(encoded, min_side, {})
    except BadImage:
        raise
    except Exception:  # Pillow raises many types, for faults of the metadata as of the pixels
        repaired = repair(encoded)
        if repaired is None:
            raise
    first, *others = repaired.versions
    if others:
        pixels = _decode(first, None, {}).tobytes()
        if any(_decode(other, None, {}).tobytes() != pixels for other in others):
            raise EOFError("the file ends before its pixels do")
    return _decode(first, min_side, repaired.metadata)


def decode_opened(picture: Image.Image) -> Image.Image:
    """The caller's picture, which is left as it is, and may itself be the result."""
    try:
        return _as_shown(picture)
    except (OSError, ValueError):
        file = getattr(picture, "fp", None)
        if file is None or picture.tell():
            raise
    file.seek(0)  # Opened lazily, it may have a fault that can be repaired.
    return decode(file.read(), None)


def _as_shown(picture: Image.Image) -> Image.Image:
    picture.load()
    return _upright(to_rgb(_unsigned(picture), _stated_bits(picture)), orientation_of(picture))


def _decode(encoded: bytes, min_side: int | None, metadata: dict[Any, Any]) -> Image.Image:
    try:
        picture = open_picture(encoded)
    except SyntaxError:
        if not encoded.startswith(deep_colour.TIFF_STARTS):
            raise
        return one_at_a_time(_deep_tiff, encoded)  # Its samples may be of 8 bytes each.
    picture.info |= metadata
    if picture.width * picture.height > LARGE:
        shown = one_at_a_time(_shrunk, picture, min_side)
    else:
        shown = _whole(picture, encoded, min_side)
    if shown.format == "WEBP":  # Its reader consults `info` at each use.
        shown = shown.copy()
    shown.info = {}  # Pillow would turn the picture by it again, or fail to save it.
    return shown


def _deep_tiff(encoded: bytes) -> Image.Image:
    samples, orientation = deep_colour.read_tiff(encoded)
    return _upright(from_array(samples), orientation)


def _whole(picture: ImageFile.ImageFile, encoded: bytes, min_side: int | None) -> Image.Image:
    if min_side and isinstance(picture, JpegImageFile):
        picture.draft(None, (min_side, min_side))
    if deep_colour.is_16_bit_rgb(picture):
        levels = deep_colour.narrow_levels(picture, encoded)
        if levels is not None:
            return _upright(from_array(levels), orientation_of(picture))
    return _as_shown(picture)


def _shrunk(picture: ImageFile.ImageFile, min_side: int | None) -> Image.Image:
    factor = 4 if min(picture.size) >= 4096 else 2
    if isinstance(picture, JpegImageFile):  # whose decoder shrinks as it goes
        side = min(picture.size) // factor
        picture.draft(None, (min(side, min_side or side),) * 2)
        return _as_shown(picture)
    try:
        picture.load()
        small = _reduced(picture, factor)
        return _upright(to_rgb(small, _stated_bits(picture)), orientation_of(picture))
    finally:
        picture.close()  # before the next is let in


def _reduced(picture: Image.Image, factor: int) -> Image.Image:
    """A strip at a time, since a change of mode would copy it. Deep grey keeps its levels."""
    width, height = picture.size
    mode = "RGB" if not is_deep(picture) else "F" if picture.mode == "F" else "I"
    small = Image.new(mode, (-(-width // factor), -(-height // factor)))
    rows = factor * max(1, STRIP // (factor * width))
    for top in range(0, height, rows):
        strip = picture.crop((0, top, width, min(top + rows, height)))
        strip = strip.convert(mode) if is_deep(strip) else to_rgb(strip)
        small.paste(strip.reduce(factor), (0, top // factor))
    return small


def _upright(picture: Image.Image, orientation: int) -> Image.Image:
    if (method := TRANSPOSES.get(orientation)) is None:
        return picture
    upright = picture.transpose(method)
    upright.info = {}
    return upright


def _stated_bits(picture: Image.Image) -> int | None:
    """Of a TIFF that packs its samples. Any other may have more room than it uses."""
    is_packed = isinstance(picture, TiffImageFile) and picture.tag_v2.get(BITSPERSAMPLE) == (12,)
    return 12 if is_packed else None


def _unsigned(picture: Image.Image) -> Image.Image:
    """Pillow takes the upper half of a TIFF's unsigned 32 bits for negative numbers."""
    if not (isinstance(picture, TiffImageFile) and picture.mode == "I"):
        return picture
    is_signed = picture.tag_v2.get(SAMPLEFORMAT) == (2,)
    return picture if is_signed else from_array(np.asarray(picture).view(np.uint32))
