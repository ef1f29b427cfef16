"""Group a tar's files into samples."""

import os
from collections.abc import Collection, Iterable, Iterator

from siglip_jax.data.formats import files
from siglip_jax.data.formats.tar_members import Member

MAX_GROUP = 64  # files; beyond that, a shared start such as `IMG.` is plainly no sample's key

Sample = dict[str, bytes | None]  # by what follows the key and its dot; None if it was not read


def group_samples(
    members: Iterable[Member], texts: Collection[str], chosen: Collection[str]
) -> Iterator[tuple[str, Sample, int]]:
    """Each sample's key, its files, and an offset from which grouping can begin again.

    `texts` are the kinds of file that describe a picture.

    WebDataset's key ends at the first dot, as in `a.left.jpg`, `a.txt`. But people's own names
    have dots too, as in `scan 3.05.jpg`, `scan 3.05.txt`: there it ends at the picture's last.
    A kind that the user has `chosen`, such as `left.jpg`, decides.
    """
    key, last, group_offset = "", "", 0
    group: Sample = {}
    for name, content, offset in members:
        folder, base = os.path.split(name)
        start, _, kind = base.partition(".")
        start, stem = os.path.join(folder, start), kind.rpartition(".")[0]
        full = len(group) >= MAX_GROUP and not (stem.startswith(last) or last.startswith(stem))
        if group and (start != key or (full and group.keys().isdisjoint(chosen))):
            yield from ((*one, group_offset) for one in _samples(key, group, texts, chosen))
            group = {}
        group_offset = group_offset if group else offset
        key, last, group[kind] = start, stem, content
    if group:
        yield from ((*one, group_offset) for one in _samples(key, group, texts, chosen))


def _samples(
    key: str, group: Sample, texts: Collection[str], chosen: Collection[str]
) -> Iterable[tuple[str, Sample]]:
    whole = {kind.lower(): content for kind, content in group.items()}
    if not any("." in kind for kind in whole) or any("." in k and k in whole for k in chosen):
        return [(key, whole)]
    stems = {k[: k.rfind(".") + 1] for k in group if files.suffix(k) in files.IMAGE_SUFFIXES}
    by_stem: dict[str, Sample] = {}
    for kind, content in group.items():
        stem = max(filter(kind.startswith, stems), key=len, default=kind[: kind.rfind(".") + 1])
        by_stem.setdefault(stem, {})[kind[len(stem) :].lower()] = content
    described = any(stem and not by_stem[stem].keys().isdisjoint(texts) for stem in stems)
    if not stems or (not whole.keys().isdisjoint(texts) and (len(stems) == 1 or not described)):
        return [(key, whole)]
    return [(f"{key}.{stem}"[:-1], sample) for stem, sample in by_stem.items()]
