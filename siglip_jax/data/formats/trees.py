"""Open a folder: find which of its files are the data, and how they fall into splits."""

import abc
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import files, parquet, split_names
from siglip_jax.data.formats.folders import BARE, ClassFolders, class_folders, open_pictures
from siglip_jax.data.formats.listing import Listing
from siglip_jax.data.formats.metadata import is_metadata, open_metadata
from siglip_jax.data.formats.split_names import ALL
from siglip_jax.data.formats.table_files import open_tables
from siglip_jax.data.formats.tars import TarShards, holds_pairs
from siglip_jax.data.records import Source, Unreadable
from siglip_jax.errors import UserError

UNSEEN = "/?"  # stands for the files of an unreadable folder while splits are looked for


def open_tree(
    folder: str, listing: Listing, split: str | None, options: SourceOptions, needs_texts: bool
) -> Source:
    shards = _Shards.among(folder, listing, options)
    tree = shards or _Pictures(folder, listing, options, needs_texts)
    if not tree.data:
        if listing.unreadable:
            raise Unreadable(f"{folder}/{listing.unreadable[0]}")
        examples = ", ".join(map(repr, listing.files[:5])) or "nothing"
        raise UserError(f"{folder} holds no pictures, shards or metadata table; found {examples}")
    names, ignored = sorted(tree.parts), [*listing.ignored, *tree.passed_over]
    if names and not split and (doubt := tree.doubt()):
        if needs_texts:
            raise UserError(f"{folder} {doubt} {split_names.endings(*names, ALL)}")
        split = ALL
    if names and split != ALL:
        source = tree.read_split(split_names.choose_split(folder, split, names, ALL)[0])
        split_names.join_splits(folder, source, names, tree.read_split)
        ignored += _outermost(tree.outside, tree.parts.values())
    elif split in (None, ALL):
        source = tree.read(None, tree.data)
        source.unreadable = tuple(f"{folder}/{path}" for path in listing.unreadable)
        source.split, source.splits = ALL if names else None, tuple(names)
        source.name_classes()
    else:
        raise UserError(f"{folder} has no splits: leave out :{split}")
    source.ignored += tuple(map(repr, ignored))
    return source


class _Tree(abc.ABC):
    """A folder's `data` files, and the `parts` of them that are splits, as relative paths."""

    passed_over: Sequence[str] = ()  # files that might have been taken for the data

    def __init__(self, folder: str, listing: Listing, options: SourceOptions, data: list[str]):
        self.folder, self.listing, self.options, self.data = folder, listing, options, data
        self.entries = [*data, *(path + UNSEEN for path in listing.unreadable)]
        self.parts: dict[str, list[str]] = {}

    @abc.abstractmethod
    def read(self, split: str | None, data: Sequence[str]) -> Source: ...

    @abc.abstractmethod
    def doubt(self) -> str | None:
        """Why the training split is no safe default, as the start of an error."""

    @functools.cached_property
    def outside(self) -> list[str]:
        inside = set().union(*self.parts.values())
        return [path for path in self.entries if path not in inside]

    def read_split(self, split: str) -> Source:
        """A folder that cannot be read beside the splits might have made them no splits at all."""
        part = self.parts[split]
        doubtful = [path for path in self.outside if not split_names.UNLABELLED.search(path)]
        unreadable = [
            f"{self.folder}/{path.removesuffix(UNSEEN)}"
            for path in (*part, *doubtful)
            if path.endswith(UNSEEN)
        ]
        data = [path for path in part if not path.endswith(UNSEEN)]
        if not data:
            raise Unreadable(unreadable[0])
        source = self.read(split, data)
        source.split, source.unreadable = split, tuple(unreadable)
        return source

    def name(self, split: str | None) -> str:
        return f"{self.folder}:{split}" if split else self.folder


class _Shards(_Tree):
    @classmethod
    def among(cls, folder: str, listing: Listing, options: SourceOptions) -> "_Shards | None":
        """img2dataset puts Parquet beside its tars or pictures, and people keep their archives."""
        found = listing.files
        pictures, tables = list(filter(files.is_picture, found)), list(filter(is_metadata, found))
        tars = list(filter(files.is_tar, found))
        shards = tars or [f for f in found if files.suffix(f) == "parquet" and not is_metadata(f)]
        if not shards or (tables and options.image_root):
            return None
        numbered = re.search(r"(?<!\d)0+(?!\d)", os.path.basename(shards[0]))  # as a first shard is
        if pictures and len(tars) <= len(pictures):
            if tables or not _are_figures(pictures, found):
                return None
            if not (holds_pairs(f"{folder}/{tars[0]}", len(pictures)) if tars else numbered):
                return None
        elif not numbered and any("/" not in table for table in tables):
            return None
        in_doubt = not tars and (pictures or tables)
        if in_doubt and not _holds_pictures(f"{folder}/{shards[0]}", options):
            return None
        tree = cls(folder, listing, options, shards)
        tree.parts, tree.passed_over = split_names.split_shards(tree.entries), [*tables, *pictures]
        return tree

    def doubt(self) -> str | None:
        rest = [
            p
            for p in self.outside
            if not split_names.UNLABELLED.search(p) and not p.endswith(UNSEEN)
        ]
        return f"has shards that are in none of its splits, such as {rest[0]}:" if rest else None

    def read(self, split: str | None, data: Sequence[str]) -> Source:
        paths = [f"{self.folder}/{path}" for path in data]
        if files.is_tar(paths[0]):
            return TarShards(self.name(split), self.options, paths)
        return open_tables(self.name(split), paths, None, self.options)


class _Pictures(_Tree):
    def __init__(self, folder: str, listing: Listing, options: SourceOptions, needs_texts: bool):
        data = [file for file in listing.files if files.is_picture(file) or is_metadata(file)]
        super().__init__(folder, listing, options, data)
        self.needs_texts, self.passed_over = needs_texts, list(filter(files.is_tar, listing.files))
        self._metadata = functools.partial(open_metadata, folder, options, needs_texts)
        self.folders = self._split_folders()
        self.parts = {
            split: [path for path in self.entries if path.startswith(below)]
            for split, below in self.folders.items()
        } or split_names.splits_within_classes(self.entries)

    def doubt(self) -> str | None:
        inside = {p for name, part in self.parts.items() if split_names.role(name) for p in part}
        if any(map(is_metadata, inside)):  # whose pictures may lie anywhere
            return None
        if not self.folders and (inner := split_names.inner_data_set(inside)):
            return (
                f"holds several data sets, each with splits: name one, such as "
                f"{self.folder}/{inner}, or, if each is a class,"
            )
        rest = [path for path in self.data if path not in inside and files.is_picture(path)]
        if split_names.is_large_rest(rest, len(inside)):
            return (
                f"has {len(rest):,} pictures outside its usual splits, such as {rest[0]}: "
                "if a folder such as `train` is a class, rename it; otherwise"
            )
        return None

    def read(self, split: str | None, data: Sequence[str]) -> Source:
        pictures = list(filter(files.is_picture, data))
        tables = [path for path in data if not files.is_picture(path)]
        name, below = self.name(split), self.folders.get(split or "", "")
        metadata = self._metadata(name, below, tables, pictures) if tables else None
        if metadata and metadata.unnamed:
            metadata.source.ignored += (f"{metadata.unnamed:,} pictures that no table names",)
        if metadata and metadata.suffices(self.needs_texts):
            return metadata.source
        source = open_pictures(
            f"{self.folder}/{below}"[:-1],
            _below(below, pictures),
            _below(below, self.listing.files),
            self.options,
            self.needs_texts,
            functools.cache(lambda: self._classes_beside(split)),
        )
        if metadata and metadata.described and self.needs_texts:
            if source.layout == BARE:
                return metadata.source
            is_stray = split_names.are_strays(metadata.described, len(pictures))
            if isinstance(source, ClassFolders) and not (is_stray or self.options.class_names):
                raise UserError(
                    f"{name}: tables describe only {metadata.described:,} of {len(pictures):,} "
                    f"pictures: name them as the source ({self.folder}/{tables[0]}), "
                    "or set class_names if the folders are classes"
                )
        source.ignored += tuple(map(repr, tables))
        return source

    def _split_folders(self) -> dict[str, str]:
        """There are none if tables outside them speak for all their pictures."""
        tables = [path for path in self.data if not files.is_picture(path)]
        folders = split_names.split_folders(tables)  # whose pictures may lie anywhere
        if len(folders) < 2:
            others = [path for path in self.entries if not is_metadata(path)]
            folders = split_names.split_folders(others) if others else folders
        outer = [table for table in tables if not table.startswith(tuple(folders.values()))]
        if folders and outer:
            pictures = list(filter(files.is_picture, self.data))
            metadata = self._metadata(self.folder, "", outer, pictures)
            if metadata and metadata.suffices(needs_texts=True):
                return {}
        return folders

    def _classes_beside(self, split: str | None) -> set[str]:
        parts = (
            _below(self.folders.get(name, ""), list(filter(files.is_picture, part)))
            for name, part in self.parts.items()
            if split not in (name, None)
        )
        return {name for pictures in parts for name in class_folders(pictures)}


def _are_figures(pictures: Sequence[str], found: Sequence[str]) -> bool:
    if len(pictures) > split_names.MAX_FIGURES:
        return False
    stems = {file.rpartition(".")[0] for file in found if not files.is_picture(file)}
    return stems.isdisjoint(picture.rpartition(".")[0] for picture in pictures)


def _holds_pictures(path: str, options: SourceOptions) -> bool:
    with contextlib.suppress(UserError):
        return parquet.holds_pictures(path, options)
    return False


def _below(folder: str, paths: Sequence[str]) -> list[str]:
    return [path[len(folder) :] for path in paths if path.startswith(folder)]


def _outermost(paths: Sequence[str], kept: Iterable[Sequence[str]]) -> list[str]:
    """The files or whole folders in which `paths` lie, apart from folders that hold `kept` ones."""
    folders = {os.path.dirname(path) for part in kept for path in part} if paths else set()
    shared = {start for folder in folders for start in _starts(folder)}
    names = (next((one for one in _starts(path) if one not in shared), path) for path in paths)
    return list(dict.fromkeys(names))


def _starts(path: str) -> Iterable[str]:
    return itertools.accumulate(path.split("/"), "{}/{}".format)
