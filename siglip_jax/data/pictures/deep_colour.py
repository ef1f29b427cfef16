"""Colour of more than 8 bits, of which Pillow reads the top byte or nothing."""

import io
import sys

import numpy as np
from PIL import Image, ImageFile

from siglip_jax.data.pictures.faults import BadImage
from siglip_jax.data.pictures.opening import MAX_PIXELS, check_size, open_picture

MAX_BYTES = 4 * MAX_PIXELS
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Unpacking 16-bit samples in the wrong byte order gives their low bytes.
SWAPPED = {
    "RGB;16B": "RGB;16L",
    "RGB;16L": "RGB;16B",
    "RGB;16N": "RGB;16B" if sys.byteorder == "little" else "RGB;16L",
}


def is_16_bit_rgb(unloaded: ImageFile.ImageFile) -> bool:
    return bool(unloaded.tile) and _layout(unloaded.tile[0].args) in SWAPPED


def narrow_levels(high_bytes: Image.Image, encoded: bytes) -> np.ndarray | None:
    """The low bytes, if no other is used."""
    if np.asarray(high_bytes).any():
        return None
    low = open_picture(encoded)
    low.tile = [tile._replace(args=_swapped(tile.args)) for tile in low.tile]
    return np.asarray(low)


def read_tiff(encoded: bytes) -> tuple[np.ndarray, int]:
    """The samples of the first page, and its orientation."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(encoded)) as file:
        page = file.pages.first
        check_size((page.imagewidth, page.imagelength))
        if page.nbytes > MAX_BYTES:
            raise BadImage(f"image above {MAX_BYTES:,} bytes when decoded")
        is_plain = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK)
        if not is_plain or page.samplesperpixel > 4 or page.samplesperpixel == 2:
            raise BadImage("TIFF whose channels are neither grey nor RGB")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or (
            page.predictor not in tifffile.TIFF.UNPREDICTORS
        ):
            raise BadImage("TIFF whose compression needs `pip install imagecodecs`")
        samples = page.asarray()
        if page.axes == "SYX":
            samples = samples.transpose(1, 2, 0)
        return samples, page.tags.valueof("Orientation", 1)


def _layout(arguments: object) -> object:
    return arguments[0] if isinstance(arguments, tuple) and arguments else arguments


def _swapped(arguments: tuple | str | None) -> tuple | str:
    layout = SWAPPED[str(_layout(arguments))]
    return (layout, *arguments[1:]) if isinstance(arguments, tuple) else layout
