"""The short way for most training pictures: a sound JPEG that needs no turning."""

import io

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from siglip_jax.data.pictures.decoding import LARGE
from siglip_jax.data.pictures.orientation import TRANSPOSES, orientation_of
from siglip_jax.data.pictures.quiet import quietly

APP1, SCAN = b"\xff\xe1", b"\xff\xda"  # the markers of EXIF or XMP, and of the first pixels
FACTORS = (8, 4, 2)  # The decoder can shrink by others too, but is slower at those than at none.


def decode_plain_jpeg(encoded: bytes, min_side: int) -> np.ndarray | None:
    """The pixels that `load_image` would give, or None for a file that needs its care."""
    if not encoded.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
        if colours in ("CMYK", "YCCK") or width * height > LARGE or _needs_transpose(encoded):
            return None
        factor = next((one for one in FACTORS if min(width, height) >= one * min_side), 1)
        least = {"min_width": -(-width // factor), "min_height": -(-height // factor)}
        return simplejpeg.decode_jpeg(encoded, strict=True, **least)
    except Exception:  # of many types; the long way repairs the fault or names it
        return None


def _needs_transpose(encoded: bytes) -> bool:
    if not _may_have_metadata(encoded):
        return False
    with quietly():
        return orientation_of(JpegImageFile(io.BytesIO(encoded))) in TRANSPOSES


def _may_have_metadata(encoded: bytes) -> bool:
    """Steps through the header, since searching the whole file takes a tenth of decoding it."""
    start = 2
    while (marker := encoded[start : start + 2]) != SCAN:
        if marker == APP1 or not b"\xff\xc0" <= marker < b"\xff\xff":
            return True
        start += 2 + int.from_bytes(encoded[start + 2 : start + 4])
    return False
