"""Which pictures training may see, and which are kept from it so that scores on them are honest."""

import dataclasses
from collections.abc import Sequence, Set

from siglip_jax.data.holdout import hold_out, holdout_size
from siglip_jax.data.overlap import Search
from siglip_jax.data.scan import Scan


@dataclasses.dataclass(frozen=True)
class Division:
    """Pictures and names are given by their hashes, so this says nothing of what they show."""

    removed: tuple[tuple[int, ...], ...] = ()  # for each source, the records that training skips
    removed_names: frozenset[int] = frozenset()
    withheld: frozenset[int] = frozenset()  # pictures that training must not see
    # The pictures known to reach training, or whose copies do; and the names of their records.
    trained: frozenset[int] = frozenset()
    checked: int | None = None  # records searched, where that was not all of them
    former: bool = False  # The run began before format version 3, and its training must not change.

    def has_seen(self, picture: int, name: int) -> bool:
        """A picture that has been re-saved since is known by its name."""
        return picture in self.trained or (picture not in self.withheld and name in self.trained)

    def describe(self) -> str | None:
        if not self.withheld:
            return None
        among = f"the {self.checked:,} records checked" if self.checked else "all records"
        if removed := sum(map(len, self.removed)):
            return (
                f"Keeping {removed:,} records out of training, having looked for copies in {among}"
            )
        return f"Found no evaluation picture, nor a copy of one, in {among}"

    def withheld_in(self, scan: Scan) -> set[int]:
        named = (i for i in scan.names if not self.removed_names.isdisjoint(scan.portable_names(i)))
        renamed = {scan.pictures[index] for index in named} - scan.where(self.has_seen)
        return renamed | (self.withheld & scan.distinct)


def divide(search: Search, fractions: Sequence[float], parent: Division) -> Division:
    """Withholds the evaluated pictures, a fraction of each source's own, and the copies of both.

    `parent` is the division of the run that gave the starting model.
    """
    known = search.outside.where(parent.has_seen)
    for scan in search.scans:
        seen = scan.where(parent.has_seen)
        # Of a large source it recorded only a sample, and will have trained on the rest as well.
        known |= scan.distinct - parent.withheld_in(scan) if seen and parent.checked else seen
    # Rather than leave a source with nothing, it is trained on, and the scores say so.
    withheld = search.evaluated - search.with_copies(search.covered())
    for source, scan, part in zip(search.sources, search.scans, fractions, strict=True):
        if part:
            withheld |= hold_out(source.name, scan.distinct, part, search.copies, withheld, known)
    return _division(search, withheld, known | parent.trained)


def divide_again(search: Search, earlier: Division) -> Division:
    """For a run whose sources have changed. No picture changes sides; only new ones are placed."""
    scans = (search.outside, *search.scans)
    known = set[int]().union(*(scan.where(earlier.has_seen) for scan in scans))
    kept = set(earlier.withheld).union(*map(earlier.withheld_in, search.scans))
    wanted = search.with_copies(kept) | (set() if earlier.former else search.evaluated)
    withheld = (wanted - known) | earlier.withheld
    return _division(search, withheld, known | earlier.trained, earlier.former)


def divide_as_formerly(search: Search, fraction: float) -> Division:
    """As runs began before format version 3: one holdout from all sources, blind to copies."""
    pictures = sorted(search.inside)
    count = holdout_size(len(pictures), fraction, len(pictures)) if fraction else 0
    return _division(search, set(pictures[:count]), set(), former=True)


def _division(
    search: Search, withheld: Set[int], known: Set[int], former: bool = False
) -> Division:
    scans = search.scans
    trained = {*(search.inside - withheld), *known}
    scored = search.outside.distinct | (withheld & search.inside)
    trained |= {picture for picture in scored if not trained.isdisjoint(search.copies(picture))}
    trained = trained.union(*(scan.names_of(trained) for scan in (search.outside, *scans)))
    removed = tuple(scan.holding(withheld) for scan in scans)
    pairs = zip(scans, removed, strict=True)
    names = frozenset[int]().union(*(scan.portable_names(i) for scan, its in pairs for i in its))
    return Division(removed, names, frozenset(withheld), frozenset(trained), search.checked, former)
