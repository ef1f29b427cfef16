"""Rewriting a file that Pillow refuses for its metadata, or for the lack of an end marker."""

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # but not a restart marker
JPEG_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = {0xC2, 0xC6, 0xCA, 0xCE}
SCAN, END, APP0, APP1, APP14 = 0xDA, 0xD9, 0xE0, 0xE1, 0xEE
FILLERS = [bytes(range(first, 0, -3)) for first in (0xFE, 0xB6, 0x59)]  # unlike in their first bits

PNG_START = b"\x89PNG\r\n\x1a\n"
MAX_TEXT = 2**20  # bytes of a compressed text that are searched for an orientation

AVIF_EXIF_ITEM = re.compile(rb"(?<=infe\x02.{7})Exif", re.DOTALL)


class Repaired(NamedTuple):
    """The pixels are whole only if all `versions` decode alike."""

    versions: list[bytes]
    metadata: dict[str, Any]  # for Pillow's `info`: what was taken out, and may tell an orientation


def repair(encoded: bytes) -> Repaired | None:
    if encoded.startswith(JPEG_START):
        return _repair_jpeg(encoded)
    if encoded.startswith(PNG_START):
        return _repair_png(encoded)
    if encoded[4:8] == b"ftyp":  # AVIF's orientation is apart from its EXIF, which is hidden here.
        return Repaired([AVIF_EXIF_ITEM.sub(b"skip", encoded, count=1)], {})
    return None


def _repair_jpeg(encoded: bytes) -> Repaired | None:
    segments = list(_jpeg_segments(encoded))
    kept, metadata = [JPEG_START], dict[str, Any]()
    for marker, body, whole in segments:
        tells_colour_space = len(body) >= 12 and (marker, body[:4]) in (
            (APP0, b"JFIF"),
            (APP14, b"Adob"),
        )
        if marker < APP0 or tells_colour_space:
            kept.append(whole)
        elif marker == APP1:
            metadata.setdefault("exif" if body.startswith(b"Exif") else "xmp", body)
    plain = b"".join(kept)
    if segments[-1][0] == END:
        return Repaired([plain], metadata)
    if not _has_every_scan(segments):
        return None
    # At an early end marker libjpeg makes up the rest. So other data is offered in its place,
    # also after the restart marker that would come next: a whole scan has no use for any of it.
    restarts = JPEG_RESTART.findall(kept[-1])
    restart = bytes([0xFF, 0xD0 + (ord(restarts[-1]) + 1) % 8 if restarts else 0xD0])
    endings = [b"", *(filler + restart + filler for filler in FILLERS)]
    return Repaired([plain.rstrip(b"\xff") + ending + JPEG_END for ending in endings], metadata)


def _jpeg_segments(encoded: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's marker, its body, and all its bytes, which for a scan include its data."""
    found = JPEG_MARKER.search(encoded)
    while found:
        start, marker = found.start(), found[0][1]
        if marker == END:
            yield marker, b"", JPEG_END
            return
        end = found.end() + int.from_bytes(encoded[start + 2 : start + 4])
        body, found = encoded[start + 4 : end], JPEG_MARKER.search(encoded, end)
        if marker == SCAN:
            end = found.start() if found else len(encoded)
        yield marker, body, encoded[start:end]


def _has_every_scan(segments: list[tuple[int, bytes, bytes]]) -> bool:
    """Whether the scans that have begun cover the last bit of every coefficient."""
    kind, frame = next(((m, body) for m, body, _ in segments if m in FRAMES), (0, b""))
    missing = {(component, index) for component in frame[6::3] for index in range(64)}
    for body in (body for marker, body, _ in segments if marker == SCAN):
        first, last, bits = body[-3:] if kind in PROGRESSIVE_FRAMES else (0, 63, 0)
        if bits & 0x0F == 0:
            missing -= {(c, index) for c in body[1:-3:2] for index in range(first, last + 1)}
    return not missing


def _repair_png(encoded: bytes) -> Repaired:
    kept, metadata = [PNG_START], dict[str, Any]()
    for kind, body, whole in _png_chunks(encoded):
        if kind in (b"IHDR", b"PLTE", b"IDAT"):
            kept.append(whole)
        elif kind == b"tRNS":
            kept.append(whole[:-4] + zlib.crc32(kind + body).to_bytes(4))
        elif kind == b"eXIf":
            metadata["exif"] = body
        elif body.startswith(b"XML:com.adobe.xmp\0"):
            metadata["xmp"] = _png_text(kind, body)
        elif body.startswith(b"Raw profile type exif\0"):
            metadata["Raw profile type exif"] = _png_text(kind, body).decode("latin-1")
    return Repaired([b"".join(kept)], metadata)


def _png_chunks(encoded: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each one's type, its body, and all its bytes."""
    start = len(PNG_START)
    while start + 8 <= len(encoded):
        length, kind = struct.unpack_from(">I4s", encoded, start)
        if kind == b"IEND" or not kind.isalpha():
            return
        whole = encoded[start : start + length + 12]
        yield kind, whole[8 : 8 + length], whole
        start += len(whole)


def _png_text(kind: bytes, body: bytes) -> bytes:
    text = body.partition(b"\0")[2]
    if kind == b"zTXt":
        text = text[1:]
    elif kind == b"iTXt":
        text = text[2:].split(b"\0", 2)[-1]
    with contextlib.suppress(zlib.error):  # if it is not compressed
        return zlib.decompressobj().decompress(text, MAX_TEXT)
    return text
