"""A stored index of embeddings: one SQLite file in a folder of its own.

Vectors are kept by a hash of what they embed, and committed batch by batch. The list of items,
which is what a search sees, is replaced in one transaction at the end. So a killed run leaves
the previous index whole, and its vectors for the next run.
"""

import contextlib
import dataclasses
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from siglip_jax.errors import UserError
from siglip_jax.storage import PathLike, is_remote
from siglip_jax.storage.lock import lock_file
from siglip_jax.storage.ownership import check_empty

FORMAT_VERSION = 1
DATABASE, LOCK = "index.sqlite", ".index.lock"
VECTOR = np.dtype("<f4")
TABLES = (
    "header (format_version INTEGER, kind TEXT, model TEXT, fingerprint TEXT)",
    "items (name TEXT, text TEXT, digest BLOB)",
    "vectors (digest BLOB PRIMARY KEY, vector BLOB)",
    "thumbnails (digest BLOB PRIMARY KEY, jpeg BLOB)",
)

Kind = Literal["images", "texts"]


@dataclasses.dataclass(frozen=True)
class Header:
    kind: Kind
    model: str  # a name that opens it from any working directory
    fingerprint: str


class Item(NamedTuple):
    name: str
    text: str | None  # the text itself, or a picture's caption
    digest: bytes


class Index:
    """An open index; see `read_index` and `write_index`."""

    def __init__(self, database: sqlite3.Connection, header: Header):
        self._database = database
        self.header = header

    def batches(self, size: int = 8192) -> Iterator[tuple[list[Item], np.ndarray]]:
        """The items in source order, with their unit vectors [n, d]."""
        cursor = self._database.execute(
            "SELECT name, text, digest, vector FROM items JOIN vectors USING (digest) "
            "ORDER BY items.rowid"
        )
        while rows := cursor.fetchmany(size):
            vectors = np.frombuffer(b"".join(row[3] for row in rows), VECTOR)
            yield [Item(*row[:3]) for row in rows], vectors.reshape(len(rows), -1)

    def items(self) -> Iterator[Item]:
        rows = self._database.execute("SELECT name, text, digest FROM items ORDER BY rowid")
        return map(Item._make, rows)

    def source(self) -> str | None:
        """The SOURCE that it was made from, which older indexes do not record."""
        if not self._database.execute("PRAGMA table_info(source)").fetchall():
            return None
        return os.fsdecode(self._database.execute("SELECT name FROM source").fetchone()[0])

    def thumbnail(self, digest: bytes) -> bytes:
        """A small JPEG of an indexed picture."""
        query = "SELECT jpeg FROM thumbnails WHERE digest = ?"
        return self._database.execute(query, [digest]).fetchone()[0]

    def digests(self) -> set[bytes]:
        """Everything that has a vector."""
        return {digest for (digest,) in self._database.execute("SELECT digest FROM vectors")}

    def add_vectors(
        self, digests: Sequence[bytes], vectors: np.ndarray, thumbnails: Sequence[bytes | None]
    ) -> None:
        with self._database:
            rows = zip(digests, map(bytes, vectors.astype(VECTOR)), strict=True)
            self._database.executemany("INSERT INTO vectors VALUES (?, ?)", rows)
            pictures = zip(digests, thumbnails, strict=True)
            self._database.executemany("INSERT INTO thumbnails VALUES (?, ?)", pictures)

    def note_source(self, source: str) -> None:
        with self._database:
            self._database.execute("BEGIN")
            self._set_source(source)

    def replace_items(
        self, items: Iterable[Item], source: str, *, keep_unlisted: bool = False
    ) -> int:
        """Make `items` the whole content. Returns how many vectors that left without a use.

        With `keep_unlisted`, vectors that have never been an item's stay for a later update.
        """
        items = list(items)
        former = {item.digest for item in self.items()} if keep_unlisted else self.digests()
        unused = [(digest,) for digest in former - {item.digest for item in items}]
        with self._database:
            self._database.execute("DELETE FROM items")
            self._database.executemany("INSERT INTO items VALUES (?, ?, ?)", items)
            self._database.execute("UPDATE header SET model = ?", [self.header.model])
            self._set_source(source)
            self._database.executemany("DELETE FROM thumbnails WHERE digest = ?", unused)
            self._database.executemany("DELETE FROM vectors WHERE digest = ?", unused)
        return len(unused)

    def _set_source(self, source: str) -> None:
        self._database.execute("CREATE TABLE IF NOT EXISTS source (name BLOB)")
        self._database.execute("DELETE FROM source")
        self._database.execute("INSERT INTO source VALUES (?)", [os.fsencode(source)])


@contextlib.contextmanager
def read_index(folder: PathLike) -> Iterator[Index]:
    """Open the index as the last finished `siglip embed` left it."""
    folder = _local(folder)
    if not (folder / DATABASE).is_file():
        raise UserError(f"{folder} holds no index; make one with `siglip embed`")
    with _connect(folder) as database:
        database.execute("BEGIN")  # one snapshot, whatever a writer does meanwhile
        header = _stored_header(database, folder)
        if not header or not database.execute("SELECT 1 FROM items").fetchone():
            raise UserError(f"the index in {folder} is unfinished; run `siglip embed` again")
        yield Index(database, header)


@contextlib.contextmanager
def write_index(folder: PathLike, header: Header) -> Iterator[Index]:
    """Open or start the index in `folder`, as its only writer."""
    check_index_folder(folder)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    in_use = UserError(f"another `siglip embed` is writing to {folder}; wait for it")
    with lock_file(folder / LOCK, in_use), _connect(folder) as database:
        stored = _stored_header(database, folder)
        if not stored or not database.execute("SELECT 1 FROM vectors").fetchone():
            _start(database, header)
        elif stored.fingerprint != header.fingerprint:
            raise UserError(
                f"{folder} holds the vectors of another model ({stored.model}, as it was then); "
                "choose a new folder"
            )
        elif stored.kind != header.kind:
            raise UserError(f"{folder} holds {stored.kind}, not {header.kind}; choose a new folder")
        yield Index(database, header)


def check_index_folder(folder: PathLike) -> None:
    """Refuses a folder that holds something, but no index."""
    if not (_local(folder) / DATABASE).exists():
        check_empty(folder, but_for=[LOCK])


def _local(folder: PathLike) -> Path:
    if is_remote(folder):
        raise UserError(f"an index must be on a local disk, not at {folder}; copy it afterwards")
    return Path(folder)


@contextlib.contextmanager
def _connect(folder: Path) -> Iterator[sqlite3.Connection]:
    try:
        # The timeout lets a commit and a long search wait for one another.
        with contextlib.closing(sqlite3.connect(folder / DATABASE, timeout=600)) as database:
            yield database
    except sqlite3.DatabaseError as error:
        raise UserError(f"cannot use {folder / DATABASE} as an index: {error}") from error


def _stored_header(database: sqlite3.Connection, folder: Path) -> Header | None:
    if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        return None
    (version,) = database.execute("SELECT format_version FROM header").fetchone()
    if version > FORMAT_VERSION:
        raise UserError(f"the index in {folder} has a newer format ({version}); upgrade siglip_jax")
    return Header(*database.execute("SELECT kind, model, fingerprint FROM header").fetchone())


def _start(database: sqlite3.Connection, header: Header) -> None:
    with database:
        database.execute("BEGIN")
        for table in TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        database.execute("DELETE FROM header")
        row = (FORMAT_VERSION, *dataclasses.astuple(header))
        database.execute("INSERT INTO header VALUES (?, ?, ?, ?)", row)
