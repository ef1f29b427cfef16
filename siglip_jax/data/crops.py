"""Training's view of a picture: a random crop, resized quickly and without aliasing."""

import math
import threading
from typing import NamedTuple

import numpy as np
from PIL import Image

from siglip_jax.data.images import FILTERS, ImageSpec, load_image
from siglip_jax.data.pictures.jpeg import decode_plain_jpeg

try:
    import cykooz_resizer as simd
except ImportError:  # It has no build for Linux on ARM.
    simd = None

MAX_STRETCH = 4 / 3  # of a crop's shape, against the whole picture's
# A JPEG's decoder shrinks by averaging blocks, which aliases. So it leaves this factor to a filter.
REDUCING_GAP = 2
SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom"}  # the same as Pillow's

_this_thread = threading.local()


class Crop(NamedTuple):
    """A part of the upright picture, in fractions of its sides."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Its left, top, right and bottom in a picture of this size."""
        right, bottom = min(self.left + self.width, 1), min(self.top + self.height, 1)
        return self.left * width, self.top * height, right * width, bottom * height

    def least_side(self, size: int) -> int:
        """Of a picture in which this crop has `size` pixels each way."""
        return math.ceil(size / min(self.width, self.height))


def random_crops(
    least_area: float, area: np.ndarray, shape: np.ndarray, left: np.ndarray, top: np.ndarray
) -> np.ndarray:
    """The fields of `Crop`, [n, 4], from four uniform numbers for each picture."""
    area = 1 - area * (1 - least_area)
    limit = np.minimum(math.log(MAX_STRETCH), -np.log(area))  # neither side may exceed 1
    stretch = np.exp((2 * shape - 1) * limit)
    width, height = np.sqrt([area * stretch, area / stretch]).clip(max=1)
    return np.stack([left * (1 - width), top * (1 - height), width, height], axis=1)


def load_training_pixels(encoded: bytes, spec: ImageSpec, crop: Crop) -> np.ndarray:
    """A crop as uint8 [size, size, 3]. Large JPEGs are decoded at a reduced size."""
    side = crop.least_side(REDUCING_GAP * spec.size)
    pixels = decode_plain_jpeg(encoded, side)
    if pixels is None:
        pixels = np.asarray(load_image(encoded, min_side=side))
    if simd is None:
        return _resized_by_pillow(Image.fromarray(pixels), spec, crop)
    return _resized(pixels, spec, crop)


def load_as_formerly(encoded: bytes, spec: ImageSpec, crop: Crop) -> np.ndarray:
    """For runs that began before format version 4, whose pixels must stay as they were."""
    return _resized_by_pillow(load_image(encoded, min_side=crop.least_side(spec.size)), spec, crop)


def mirrored(pixels: np.ndarray) -> np.ndarray:
    result = np.empty_like(pixels)
    for channel in range(3):  # several times faster than reversing three bytes at a time
        result[:, :, channel] = pixels[:, ::-1, channel]
    return result


def _resized_by_pillow(picture: Image.Image, spec: ImageSpec, crop: Crop) -> np.ndarray:
    size = spec.size, spec.size
    return np.asarray(picture.resize(size, FILTERS[spec.resample], crop.box(*picture.size)))


def _resized(pixels: np.ndarray, spec: ImageSpec, crop: Crop) -> np.ndarray:
    height, width, _ = pixels.shape
    left, top, right, bottom = crop.box(width, height)
    options = simd.ResizeOptions(
        simd.ResizeAlg.convolution(simd.FilterType[SIMD_FILTERS[spec.resample]]),
        crop_box=simd.CropBox(left, top, _span(left, right), _span(top, bottom)),
    )
    if not hasattr(_this_thread, "resizer"):
        _this_thread.resizer = simd.Resizer()  # It keeps its working memory.
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    result = simd.ImageData(spec.size, spec.size, simd.PixelType.U8x3)
    _this_thread.resizer.resize(source, result, options)
    return np.ndarray((spec.size, spec.size, 3), np.uint8, result.get_buffer())


def _span(start: float, end: float) -> float:
    """The resizer refuses a box that passes the edge, even by a rounding error."""
    span = end - start
    return math.nextafter(span, 0) if start + span > end else span
