"""Tell from a path which reader it needs. Readers are imported on demand: some are slow to load."""

import os
import re
from collections.abc import Sequence

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import files
from siglip_jax.data.formats.listing import Listing, expand, files_beside, list_folder
from siglip_jax.data.formats.split_names import MAX_FIGURES
from siglip_jax.data.records import Source, Unreadable
from siglip_jax.errors import UserError
from siglip_jax.storage import Path, absolute
from siglip_jax.storage.walking import is_broken_link

TFDS_VERSION = re.compile(r"(?:^|/)\d+\.\d+\.\d+/$")


def open_path(path: str, split: str | None, options: SourceOptions, needs_texts: bool) -> Source:
    """A layout that leaves the texts in doubt is an error only for a caller that `needs_texts`."""
    path = absolute(path)
    if is_broken_link(path):
        raise UserError(f"{path} is a link to {os.readlink(path)}, which is away or forbidden")
    if Path(path).is_dir():
        return _open_folder(path.rstrip("/"), split, options, needs_texts)
    listing = Listing([path], [], []) if Path(path).exists() else expand(path)
    source = _open_files(path, listing.files, split, options, needs_texts)
    if split and not source.splits:
        raise UserError(f"{path} has no splits: leave out :{split}")
    source.unreadable = tuple(listing.unreadable)
    source.name_classes()
    return source


def _open_files(
    name: str, paths: list[str], split: str | None, options: SourceOptions, needs_texts: bool
) -> Source:
    tars = [path for path in paths if files.is_tar(path)]
    kinds = {files.suffix(path) for path in paths if not files.is_tar(path)}
    if tars and kinds <= {"parquet", "json", "txt"}:  # what shards' writers put beside them
        from siglip_jax.data.formats.tars import TarShards

        return TarShards(name, options, tars)
    if pictures := list(filter(files.is_picture, paths)):
        from siglip_jax.data.formats.folders import open_pictures

        folder = files.common_folder(pictures)
        beside = [path.removeprefix(f"{folder}/") for path in sorted(files_beside(pictures))]
        pictures = [path.removeprefix(f"{folder}/") for path in pictures]
        return open_pictures(folder, pictures, beside, options, needs_texts)
    if not tars and len(kinds) == 1 and kinds <= set(files.TABLE_SUFFIXES):
        from siglip_jax.data.formats.table_files import open_tables

        return open_tables(name, paths, split, options)
    raise UserError(
        f"{name}: a source is a folder, or files of one kind: pictures, .tar or "
        f".{', .'.join(files.TABLE_SUFFIXES)} (save a spreadsheet as CSV)"
    )


def _open_folder(
    folder: str, split: str | None, options: SourceOptions, needs_texts: bool
) -> Source:
    listing = list_folder(folder)
    if prepared := _tfds_folders(listing.files):
        beside = _data_beside(prepared, listing.files)
        dataset = next(filter(TFDS_VERSION.search, prepared), None)
        if len(beside) <= (MAX_FIGURES if dataset else 0):
            from siglip_jax.data.formats.tfds import open_prepared

            return open_prepared([f"{folder}/{one}"[:-1] for one in prepared], split, options)
        if dataset and needs_texts:
            raise UserError(
                f"{folder} holds both a TFDS dataset and files such as {beside[0]}: "
                f"name {folder}/{dataset[:-1]}, or those files by their folder or a pattern"
            )
        listing = listing._replace(ignored=[*listing.ignored, *(one[:-1] for one in prepared)])
    from siglip_jax.data.formats.trees import open_tree

    try:
        return open_tree(folder, listing, split, options, needs_texts)
    except UserError as error:
        if listing.unreadable and not isinstance(error, Unreadable):  # It may be the cause.
            unseen = Unreadable(f"{folder}/{listing.unreadable[0]}")
            raise UserError(f"{error} (and {unseen})") from None
        raise


def _tfds_folders(found: Sequence[str]) -> list[str]:
    """Each ends in a slash, or is empty for the top."""
    infos = [file for file in found if f"/{file}".endswith("/dataset_info.json")]
    if infos and any(re.search(r"\.(array_record|tfrecord)-", file) for file in found):
        return [info.removesuffix("dataset_info.json") for info in infos]
    return []


def _data_beside(prepared: Sequence[str], found: Sequence[str]) -> list[str]:
    """Pictures and tars, other than those that TFDS keeps in `downloads`."""
    others = (
        f for f in found if not f.startswith(tuple(prepared)) and "/downloads/" not in f"/{f}"
    )
    return [file for file in others if files.is_picture(file) or files.is_tar(file)]
