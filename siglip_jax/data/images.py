"""Decode and resize pictures exactly, for evaluation and inference."""

import dataclasses
import os
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from siglip_jax.data.pictures.decoding import decode, decode_opened
from siglip_jax.data.pictures.faults import BadImage
from siglip_jax.data.pictures.levels import from_array
from siglip_jax.data.pictures.quiet import quietly
from siglip_jax.errors import Outage, UserError
from siglip_jax.storage.outages import Unusable
from siglip_jax.storage.reading import read_file

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@runtime_checkable
class Array(Protocol):
    """Of NumPy, JAX or PyTorch."""

    def __array__(self) -> np.ndarray: ...


ImageInput = str | os.PathLike | bytes | Image.Image | Array


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """A model's preprocessing: squash to `size` × `size` with this filter."""

    size: int
    resample: str = "bilinear"

    def __post_init__(self) -> None:
        if self.size < 1:
            raise UserError(f"the image size must be positive, not {self.size}")
        if self.resample not in FILTERS:
            raise UserError(f"resample must be {' or '.join(FILTERS)}, not {self.resample!r}")


def load_pixels(image: ImageInput, spec: ImageSpec) -> np.ndarray:
    """The whole picture, fully decoded, as uint8 [size, size, 3]."""
    return np.asarray(load_image(image).resize((spec.size, spec.size), FILTERS[spec.resample]))


def load_image(image: ImageInput, *, min_side: int | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, RGB, and white where it is transparent.

    With `min_side`, a JPEG may come out 2, 4 or 8 times smaller, but with no shorter side.
    A file of more than 80 million pixels always comes out at least 2 times smaller.
    """
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    try:
        with quietly():
            return _load(image, min_side)
    except BadImage as error:
        raise BadImage(error.reason, name) from None
    except (Outage, Unusable):
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise BadImage("truncated or damaged image", name) from error


def read_image_file(path: str | os.PathLike) -> bytes:
    """The bytes of a local or remote file."""
    try:
        return read_file(path)
    except Unusable:
        raise
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        raise BadImage("missing image file", os.fspath(path)) from None
    except OSError as error:
        raise BadImage(
            f"unreadable image file ({os.strerror(error.errno or 0)})", os.fspath(path)
        ) from None


def _load(image: Any, min_side: int | None) -> Image.Image:
    if isinstance(image, str | os.PathLike):
        image = read_image_file(image)
    if isinstance(image, bytes):
        if not image:
            raise BadImage("empty image")
        return decode(image, min_side)
    if isinstance(image, Image.Image):
        return decode_opened(image)
    if isinstance(image, Array):
        return from_array(as_numpy(image))
    raise BadImage(
        f"a {type(image).__name__} is no picture; give a path, bytes, a PIL image or an array"
    )


def as_numpy(array: Array) -> np.ndarray:
    try:
        return np.asarray(array)
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, say, which tells what to do
        raise BadImage(f"an array that NumPy cannot read ({error})") from error
