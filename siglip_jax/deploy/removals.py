"""Which of an index's items an update may drop without being asked to."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence, Set

from siglip_jax.data.formats.files import is_hidden
from siglip_jax.deploy.contents import Contents
from siglip_jax.deploy.index import Index, Item
from siglip_jax.errors import UserError
from siglip_jax.storage import Path
from siglip_jax.storage.ownership import SYSTEM_NAMES

# An ordinary update drops up to this fraction of an index: always a FEW, and never more than MANY.
MAX_FRACTION, FEW, MANY = 0.2, 2, 1000
SEPARATOR = re.compile(r"/|$")


def items_within(places: Set[str], items: Iterable[Item]) -> list[Item]:
    """Those that are one of these files, or lie in one of these folders or shards."""
    if not places:
        return []
    return [
        item
        for item in items
        if any(item.name[: end.start()] in places for end in SEPARATOR.finditer(item.name))
    ]


def check_removals(
    index: Index, contents: Contents, found: Sequence[Item], kept: Sequence[Item]
) -> None:
    """Refuses a mass removal, and another source. One that holds the same has only moved."""
    held, listed, source = index.digests(), list(index.items()), index.source()
    staying = {item.digest for item in (*found, *kept)}
    is_same = source and source.removesuffix(":all") == contents.origin.removesuffix(":all")
    # An edited picture is still there. A line's name is only its number.
    if contents.kind == "images" and (is_same or source is None):
        names = {item.name for item in found}
        staying |= {item.digest for item in listed if item.name in names}
    # The work of an interrupted run has no names yet, and counts too.
    names_by_digest = dict.fromkeys(() if contents.unreadable else held, "")
    names_by_digest |= {item.digest: item.name for item in listed}
    gone = {digest: name for digest, name in names_by_digest.items() if digest not in staying}

    example = next((f", such as {name}" for name in gone.values() if name), "")
    loss = f"lacks {len(gone):,} of the {len(held):,} {contents.kind} in the index{example}"
    new = len(staying - held)
    if source is None:  # An older index knows only its items' names.
        is_same = _lie_near(contents.split_of or contents.name, gone.values())
    is_split_anew = contents.split_of and (is_same or _lie_near(contents.split_of, gone.values()))
    if is_split_anew and any(Path(name).is_file() for name in gone.values() if name):
        raise UserError(
            f"{contents.origin} is read as one of its splits, which {loss}; nothing was changed. "
            f"Give {contents.split_of}:all to keep every split, or add --replace to drop the others"
        )
    if not is_same and (gone or (listed and new > len(held))):
        difference = loss if gone else f"has {new:,} more than its {len(held):,} {contents.kind}"
        raise UserError(
            f"the index was made from {source or 'another source'}, and {contents.origin} "
            f"{difference}; nothing was changed. Choose another --out, or add --replace to index "
            "this source instead"
        )
    is_mass = len(gone) > min(MAX_FRACTION * len(held), MANY)
    if len(gone) > FEW and (is_mass or any(map(_was_in_empty_folder, gone.values()))):
        raise UserError(
            f"{contents.origin} {loss}; nothing was changed. If a disk is missing, mount it; "
            "if they are meant to go, add --replace"
        )


def _was_in_empty_folder(name: str) -> bool:
    """That is how a mount point looks while its disk is away: empty, but for a system's files."""
    if not os.path.isabs(name):
        return False
    folder = next(filter(os.path.exists, Path(name).parents))
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return all(one.name in SYSTEM_NAMES or is_hidden(f"{one.name}/") for one in entries)
    return False


def _lie_near(source: str, names: Iterable[str]) -> bool:
    """Whether they are all in that folder, or in that file's."""
    folder = source if Path(source).is_dir() else os.path.dirname(source)
    return all(name.startswith(os.path.join(folder, "")) for name in names if name)
