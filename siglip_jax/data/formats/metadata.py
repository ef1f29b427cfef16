"""Hugging Face's `metadata.csv` and its like: tables that describe the pictures around them."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.files import suffix
from siglip_jax.data.formats.table_files import open_tables
from siglip_jax.data.formats.tables import Table
from siglip_jax.data.records import Source
from siglip_jax.errors import UserError

NAMES = {"metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet"}


class Metadata(NamedTuple):
    source: Source
    described: int  # pictures; a table at the top of a source or split speaks for them all
    unnamed: int = 0

    def suffices(self, needs_texts: bool) -> bool:
        """Captions are worth the loss of many pictures only to those who need them."""
        if needs_texts:
            return self.described >= self.unnamed
        return self.unnamed < self.described and self.unnamed <= max(1, self.described // 10)


def is_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in NAMES


def open_metadata(
    folder: str,
    options: SourceOptions,
    needs_texts: bool,
    name: str,
    top: str,
    tables: Sequence[str],
    pictures: Sequence[str],
) -> Metadata | None:
    """None if the tables cannot be read and the pictures can do without them.

    All paths are relative to `folder`.
    """
    folders = tuple({table[: table.rfind("/") + 1] for table in tables})
    beyond = sum(not picture.startswith(folders) for picture in pictures)
    try:
        source = _open_outermost(name, folder, tables, options)
    except UserError as error:
        asked_for = options.image_column or options.image_root
        if beyond or (pictures and not needs_texts and not asked_for):
            return None
        if pictures:
            raise UserError(f"{error}; if it is not about the pictures, rename it") from None
        raise
    if top in folders or options.image_root or not pictures:
        return Metadata(source, max(1, len(pictures)))
    if isinstance(source, Table) and (beyond or not needs_texts):
        named = set(map(os.path.normpath, source.paths()))
        described = sum(os.path.normpath(f"{folder}/{picture}") in named for picture in pictures)
    else:  # Counting rows is enough, and far quicker.
        rows = len(pictures) if source.size is None else source.size
        described = 0 if beyond else min(rows, len(pictures))
    return Metadata(source, described, len(pictures) - described)


def _open_outermost(
    name: str, folder: str, tables: Sequence[str], options: SourceOptions
) -> Source:
    """All the tables or, if they do not go together, those with no other in a folder above."""
    try:
        return _open(name, folder, tables, options)
    except UserError:
        folders = {table[: table.rfind("/") + 1] for table in tables}
        inner = [
            table
            for table in tables
            if any(table.startswith(one) and "/" in table[len(one) :] for one in folders)
        ]
        if not inner:
            raise
    source = _open(name, folder, [table for table in tables if table not in inner], options)
    source.ignored += tuple(map(repr, inner))
    return source


def _open(name: str, folder: str, tables: Sequence[str], options: SourceOptions) -> Source:
    if len(set(map(suffix, tables))) > 1:
        raise UserError(f"{name} has metadata of several kinds, such as {tables[0]}: name one file")
    return open_tables(name, [f"{folder}/{table}" for table in tables], None, options)
