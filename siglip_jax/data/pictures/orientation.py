"""Turning a picture upright, by whatever is left of its EXIF or XMP."""

import re
import struct

from PIL import ExifTags, Image

TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# An entry of an EXIF directory in each byte order: tag 0x0112, one SHORT, and its value.
ENTRIES = {
    "<": re.compile(rb"\x12\x01\x03\0\x01\0\0\0([\x01-\x08])\0"),
    ">": re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0([\x01-\x08])"),
}
ENTRY_BYTES = 12
IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


def orientation_of(picture: Image.Image) -> int:
    """The EXIF orientation of the loaded `picture`. 1 is upright."""
    try:
        code = picture.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many types on malformed EXIF
        code = None
    if code is None and picture.format != "TIFF":  # which Pillow turns as it loads
        code = _from_broken_exif(picture.info.get("exif")) or _from_xmp(picture.info.get("xmp"))
    return code or 1


def _from_broken_exif(exif: object) -> int | None:
    """Pillow stops at a bad header or at the first bad entry, though this one may be whole."""
    if not isinstance(exif, bytes):
        return None
    exif = exif.removeprefix(b"Exif\0\0")
    for order, entry in ENTRIES.items():
        if (found := entry.search(exif)) and not _is_of_thumbnail(exif, order, found.start()):
            return ord(found[1])
    return None


def _is_of_thumbnail(exif: bytes, order: str, position: int) -> bool:
    """Whether a sound header places the picture's own entries elsewhere."""
    if exif[:4] not in (b"II*\0", b"MM\0*"):
        return False
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, directory)
    except struct.error:
        return exif.startswith(b"II") != (order == "<")  # a maker's note, in the other order
    return not 0 <= position - (directory + 2) < ENTRY_BYTES * entries


def _from_xmp(xmp: object) -> int | None:
    found = IN_XMP.search(xmp) if isinstance(xmp, bytes) else None
    return int(found[1]) if found else None
