"""Reading a picture's header, with our own limit on its size in the place of Pillow's."""

import io
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image, ImageFile
from PIL.TiffImagePlugin import (
    STRIPBYTECOUNTS,
    STRIPOFFSETS,
    TILEBYTECOUNTS,
    TILEOFFSETS,
    TiffImageFile,
)

from siglip_jax.data.pictures.faults import BadImage
from siglip_jax.data.pictures.quiet import is_decoding

MAX_PIXELS = 250_000_000  # Phones have sensors of 200 million.
# Pillow knows more formats, but some (EPS) run other programs on the file.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def open_picture(encoded: bytes) -> ImageFile.ImageFile:
    """As `Image.open`, but it tells a damaged picture from a file that is no picture."""
    failure: Exception = BadImage(f"not an image ({', '.join(FORMATS)}, HEIC)")
    for reader in _readers(encoded[:16]):
        try:
            picture = reader(io.BytesIO(encoded), "")
        except (SyntaxError, IndexError, TypeError, struct.error) as error:  # Pillow's "not mine"
            failure = error
        else:
            check_size(picture.size)
            if isinstance(picture, TiffImageFile) and _ends_early(picture, len(encoded)):
                raise EOFError("a strip lies beyond the end")  # libtiff would print this itself
            return picture
    raise failure


def check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadImage(f"image above {MAX_PIXELS:,} pixels")


def _check_size_for_pillow(size: tuple[int, int], **options: Any) -> None:
    """Its readers call this before they allocate. Its own limit is one for the whole program."""
    if is_decoding.get():
        check_size(size)
    else:
        _pillows_check(size, **options)


_pillows_check = Image._decompression_bomb_check
Image._decompression_bomb_check = _check_size_for_pillow


def _ends_early(tiff: TiffImageFile, length: int) -> bool:
    if tiff.info["compression"] in ("raw", "tiff_jpeg"):  # whose lengths may be wrong to no harm
        return False
    starts = tiff.tag_v2.get(STRIPOFFSETS) or tiff.tag_v2.get(TILEOFFSETS, ())
    lengths = tiff.tag_v2.get(STRIPBYTECOUNTS) or tiff.tag_v2.get(TILEBYTECOUNTS, ())
    return max(map(operator.add, starts, lengths), default=0) > length


def _readers(start: bytes) -> Iterator[Callable[..., ImageFile.ImageFile]]:
    Image.preinit()
    for name in FORMATS:
        if name not in Image.OPEN:
            Image.init()  # slow, and needless for the common formats
        reader, accepts = Image.OPEN[name]
        if accepts and accepts(start) is True:
            yield reader
    if start[4:8] == b"ftyp" and start[8:12] in HEIC_BRANDS:
        yield _open_heic


def _open_heic(file: io.BytesIO, name: str) -> ImageFile.ImageFile:
    try:
        from pillow_heif import HeifImageFile  # not registered, so `Image.open` stays as it is
    except ImportError:
        raise BadImage("HEIC image, which needs `pip install pillow-heif`") from None
    picture = HeifImageFile(file, name)
    picture.info = {}  # libheif turns the picture, and its EXIF only repeats that.
    return picture
