"""The short way for most training pictures: a sound JPEG that needs no turning."""

import io

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from siglip_jax.data.pictures.decoding import LARGE
from siglip_jax.data.pictures.orientation import upright_turn
from siglip_jax.data.pictures.quiet import quietly

FACTORS = (8, 4, 2)  # The decoder can shrink by others too, but is slower at those than at none.


def decode_plain_jpeg(encoded: bytes, min_side: int) -> np.ndarray | None:
    """The pixels that `load_image` would give, or None for a file that needs its care."""
    if not encoded.startswith(b"\xff\xd8"):
        return None
    try:
        with quietly():
            header = JpegImageFile(io.BytesIO(encoded))
            width, height = header.size
            if header.mode == "CMYK" or width * height > LARGE or upright_turn(header) is not None:
                return None
        factor = next((one for one in FACTORS if min(width, height) >= one * min_side), 1)
        least = {"min_width": -(-width // factor), "min_height": -(-height // factor)}
        return simplejpeg.decode_jpeg(encoded, strict=True, **least)
    except Exception:  # of many types; the long way mends the fault or names it
        return None
