"""Both samples as one pool, dealt out again at random to see what chance alone does."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from siglip_jax.deploy.drift.sample import Sample

# A caption with more pictures than both of these is a class, and no longer a single subject.
SUBJECT_PICTURES, SUBJECT_SHARE = 10, 0.05
DEALS_AT_ONCE = 512


class Pool:
    """The pairs in units, which are independent of each other, and which a deal keeps whole.

    A unit is one pair, unless a few pictures share a caption that the other sample lacks. Those
    may be views of one subject, which chance sends to one side together.
    """

    def __init__(self, reference: Sample, new: Sample):
        self.pairs = reference + new
        self.is_new = np.arange(len(self.pairs)) >= len(reference)
        _, caption = np.unique(self.pairs.caption_ids, return_inverse=True)
        count, count_in_new = (np.bincount(caption, w)[caption] for w in (None, self.is_new))
        side_size = np.where(self.is_new, len(new), len(reference))
        is_few = count <= np.maximum(SUBJECT_PICTURES, SUBJECT_SHARE * side_size)
        together = is_few & ((count_in_new == 0) | (count_in_new == count))
        keys = np.where(together, caption, -1 - np.arange(len(caption)))
        _, first, self.unit = np.unique(keys, return_index=True, return_inverse=True)
        self.sizes = np.bincount(self.unit)
        self.as_given = self.is_new[first]  # the deal that happened: which units are new

    @property
    def smaller_side(self) -> int:
        """In units."""
        return int(min(self.as_given.sum(), (~self.as_given).sum()))

    @property
    def possible_deals(self) -> int:
        return math.comb(len(self.sizes), self.smaller_side)

    def deals(self, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Blocks [deals, units] of `as_given` shuffled."""
        for start in range(0, count, DEALS_AT_ONCE):
            copies = np.tile(self.as_given, (min(DEALS_AT_ONCE, count - start), 1))
            yield rng.permuted(copies, axis=1)

    def mean_gaps(
        self, features: Sequence[np.ndarray], deals: int, rng: np.random.Generator
    ) -> np.ndarray:
        """For each of `features` [pairs, d], the distance between the two sides' means.

        Returns [features, 1 + deals]: as given, and then by chance.
        """
        values, pairs = np.hstack(features), len(self.pairs)
        sums = np.zeros((len(self.sizes), values.shape[1]), np.float32)
        np.add.at(sums, self.unit, values - values.mean(axis=0))
        starts = np.cumsum([0] + [feature.shape[1] for feature in features[:-1]])
        squares = self.sizes**2.0

        def gaps_and_errors(is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            new, new_squares = (is_new @ np.column_stack([self.sizes, squares])).T
            # The values are centred, so the reference's sum is minus the new side's.
            lengths = np.sqrt(np.add.reduceat((is_new @ sums) ** 2, starts, axis=1)).T
            variances = new_squares / new**2 + (squares.sum() - new_squares) / (pairs - new) ** 2
            return lengths * (1 / new + 1 / (pairs - new)), np.sqrt(variances)

        gaps, error = gaps_and_errors(self.as_given[None])
        # Where units differ in size, deals differ in their standard error: give all the same.
        chance = [error * np.divide(*gaps_and_errors(block)) for block in self.deals(deals, rng)]
        return np.hstack([gaps, *chance])
