"""What an index needs of a record's picture. Workers do this, so it imports no model."""

import io
from typing import NamedTuple

import numpy as np
import xxhash

from siglip_jax.data.images import BadImage, ImageSpec, load_image, load_pixels
from siglip_jax.data.records import Record

THUMBNAIL_SIDE = 160


class Look(NamedTuple):
    digest: bytes = b""
    pixels: np.ndarray | None = None
    thumbnail: bytes | None = None
    fault: str | None = None


def look_at(record: Record, spec: ImageSpec | None = None) -> Look:
    """It is decoded only for a `spec`."""
    try:
        digest = digest_of(encoded := record.read())
        if spec is None:
            return Look(digest)
        picture = load_image(encoded)
    except BadImage as error:
        return Look(fault=error.reason)
    pixels, thumbnail = load_pixels(picture, spec), io.BytesIO()
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.save(thumbnail, "JPEG")
    return Look(digest, pixels, thumbnail.getvalue())


def digest_of(content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content)
