"""Read a tar from front to back at a bounded cost."""

import gzip
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from siglip_jax.data.formats import files
from siglip_jax.errors import UserError

MAX_HEADER_BYTES = 1 << 20  # of a long name or of pax attributes, which tarfile reads whole
EXTENSIONS = (
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
)
MAX_OFFSET = 1 << 42  # File systems refuse to seek much further.
# tarfile lets the last three through from a header that makes no sense.
FAULTS = (
    *(tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile),
    *(ValueError, IndexError, RecursionError),
)

# Python's tarfile, and so img2dataset, writes pax attributes before every file, for its time alone.
ONLY_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)*")

Member = tuple[str, bytes | None, int]  # a name, the content if it was read, and where it begins


class DamagedTar(Exception):
    """The rest of the archive cannot be read."""


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in EXTENSIONS and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError
        return super()._proc_member(archive)  # type: ignore[misc]


def read_members(path: str, limit: Callable[[str], int], start: int = 0) -> Iterator[Member]:
    """The files from the one at `start` on. Only those of at most `limit(name)` bytes are read."""
    try:
        with files.open_binary(path) as file, tarfile.open(fileobj=file, tarinfo=_Header) as tar:
            if start:
                tar.firstmember, tar.offset = None, start  # type: ignore[attr-defined]
            while True:
                offset = 0 if tar.firstmember else tar.offset  # type: ignore[attr-defined]
                # A compressed archive cannot step back from a header that is not plain.
                plain = _plain_header(file, offset) if offset and tar.fileobj is file else None
                if plain:
                    (name, size, tar.offset), member = plain, None
                elif member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                    name, size = member.name, member.size
                else:
                    break
                if size < 0 or not offset < tar.offset < MAX_OFFSET:
                    raise tarfile.ReadError
                if (member and not member.isfile()) or files.is_hidden(name):
                    continue
                content = None
                if size <= limit(name):
                    content = (tar.extractfile(member) if member else file).read(size)  # type: ignore[union-attr]
                    if len(content) < size:
                        raise tarfile.ReadError
                yield name.removeprefix("./"), content, offset
            # tarfile takes a cut or damaged header for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError
    except UserError:
        raise
    except FAULTS as error:
        raise DamagedTar from error


def _plain_header(file: IO[bytes], offset: int) -> tuple[str, int, int] | None:
    """An ordinary file's name and size, and the next one's offset. Leaves `file` at its content.

    tarfile, which takes half as long as decoding a small picture, is left with all other headers.
    """
    file.seek(offset)
    header = file.read(512)
    try:
        if header[156:157] == tarfile.XHDTYPE:
            size, both = _checked_size(header), file.read(1024)
            if size > 512 or not ONLY_TIMES.fullmatch(both, 0, size):
                return None
            header, offset = both[512:], offset + 1024
        if header[156:157] != tarfile.REGTYPE or header[345:346] != b"\0":  # a long name's start
            return None
        size, name = _checked_size(header), header[:100].partition(b"\0")[0].decode()
    except ValueError:
        return None
    return name, size, offset + 512 + size + -size % 512


def _checked_size(header: bytes) -> int:
    """The checksum is the sum of the bytes, with spaces for its own. Adler-32 holds that sum."""
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
    if len(header) < 512 or total != int(header[148:154], 8):
        raise ValueError
    return int(header[124:136].rstrip(b"\0"), 8)
