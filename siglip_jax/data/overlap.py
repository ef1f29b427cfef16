"""Search training sources for the pictures that are evaluated, and for copies of any picture."""

import functools
import logging
from collections.abc import Iterable, Sequence, Set

from siglip_jax.data.copies import CopyFinder
from siglip_jax.data.records import IndexedSource, Record, Source
from siglip_jax.data.scan import Scan
from siglip_jax.data.subsets import wide_sample

# If more of a table's sample than this are evaluation pictures, all of it is searched. That costs
# at most twenty times as much as reading those did, and spares the batches a lot of padding.
MUCH_OVERLAP = 0.05

logger = logging.getLogger(__name__)


class Search:
    """Of `max_records` records of each source. Unless `looking`, it reads them without decoding."""

    def __init__(
        self,
        sources: Sequence[Source],
        evaluated: Iterable[Record],
        max_records: int,
        *,
        looking: bool,
        former: bool = False,
    ):
        """A `former` search reads the very records that runs before format version 3 read."""
        self.sources, self.max_records = sources, max_records
        if looking:
            logger.info("Looking for copies of evaluation pictures among the training pairs")
        self.outside = Scan(evaluated, looking=looking)
        samples = [wide_sample(source, max_records, from_start=former) for source in sources]
        self.scans = [Scan(records, looking=looking) for records, _ in samples]
        self.whole = [
            scan.read == source.size or (may_be_all and scan.read < max_records)
            for source, scan, (_, may_be_all) in zip(sources, self.scans, samples, strict=True)
        ]
        self._index()
        for number, source in enumerate(sources):
            if isinstance(source, IndexedSource) and not former and self._overlaps_much(number):
                self.scans[number], self.whole[number] = Scan(source.records(), looking=True), True
                self._index()

    @property
    def checked(self) -> int | None:
        """How many records were read, if that was not all."""
        return None if all(self.whole) else sum(scan.read for scan in self.scans)

    @property
    def inside(self) -> set[int]:
        return set[int]().union(*(scan.distinct for scan in self.scans))

    def copies(self, picture: int) -> set[int]:
        return self._find(picture) if self._find else {picture}

    def with_copies(self, pictures: Set[int]) -> set[int]:
        return set(pictures).union(*map(self.copies, pictures & self._seen))

    def covered(self) -> set[int]:
        """The pictures of any source that holds nothing but evaluation pictures."""
        found = set[int]()
        for source, scan, whole in zip(self.sources, self.scans, self.whole, strict=True):
            if not whole and scan.distinct and scan.distinct <= self.outside.distinct:
                # Other records of a stream may lie behind those that are evaluated.
                scan = Scan(source.sample(self.max_records + self.outside.read), looking=False)
            if scan.distinct <= self.evaluated:
                found |= scan.distinct
        return found

    def _index(self) -> None:
        scans = (self.outside, *self.scans)
        thumbnails = {
            picture: small for scan in scans for picture, small in scan.thumbnails.items()
        }
        self._seen = set(thumbnails)
        self._find = functools.cache(CopyFinder(thumbnails).copies) if thumbnails else None
        self.evaluated = self.with_copies(self.outside.distinct)

    def _overlaps_much(self, number: int) -> bool:
        scan = self.scans[number]
        is_much = len(scan.holding(self.evaluated)) > MUCH_OVERLAP * scan.read
        return is_much and not self.whole[number]
