"""Count and name the records that are left out."""

import collections

from siglip_jax.errors import UserError


class SkipLog:
    """Counts every skipped record by reason, and keeps the names of the first `keep` of each."""

    def __init__(self, keep: int = 1000):
        self.keep = keep
        self.reasons: collections.Counter[str] = collections.Counter()
        self.entries: list[tuple[str, str]] = []  # (name, reason)

    @property
    def count(self) -> int:
        return self.reasons.total()

    def add(self, name: str, reason: str) -> None:
        self.reasons[reason] += 1
        if self.reasons[reason] <= self.keep:
            self.entries.append((name, reason))

    def summary(self) -> str:
        """The commonest reasons on one line, each with an example."""
        first = {reason: name for name, reason in reversed(self.entries)}
        return "; ".join(
            f"{count:,} × {reason}, such as {first[reason]!r}"
            for reason, count in self.reasons.most_common(3)
        )

    def nothing_usable(self, source: str) -> UserError:
        return UserError(f"{source} has no usable pair: found {self.summary() or 'no records'}")
