"""Both samples pooled, for a permutation test that keeps related pairs together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from siglip_jax.deploy.drift.sample import Sample

# A caption with more pictures than both of these is a class, and no longer a single subject.
SUBJECT_PICTURES, SUBJECT_FRACTION = 10, 0.05
BLOCK = 512  # permutations


class Pool:
    """The pairs in clusters, which are independent, and which a permutation keeps whole.

    A cluster is one pair, unless a few pictures share a caption that the other sample lacks. Those
    may be views of one subject, which chance sends to one side together.
    """

    def __init__(self, reference: Sample, new: Sample):
        self.pairs = reference + new
        self.is_new = np.arange(len(self.pairs)) >= len(reference)
        _, caption = np.unique(self.pairs.caption_ids, return_inverse=True)
        count, count_in_new = (np.bincount(caption, w)[caption] for w in (None, self.is_new))
        side_size = np.where(self.is_new, len(new), len(reference))
        is_few = count <= np.maximum(SUBJECT_PICTURES, SUBJECT_FRACTION * side_size)
        together = is_few & ((count_in_new == 0) | (count_in_new == count))
        keys = np.where(together, caption, -1 - np.arange(len(caption)))
        _, first, self.cluster = np.unique(keys, return_index=True, return_inverse=True)
        self.sizes = np.bincount(self.cluster)
        self.observed = self.is_new[first]  # which clusters are new

    @property
    def smaller_side(self) -> int:
        """In clusters."""
        return int(min(self.observed.sum(), (~self.observed).sum()))

    @property
    def possible_permutations(self) -> int:
        return math.comb(len(self.sizes), self.smaller_side)

    def permutations(self, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Blocks [permutations, clusters] of `observed` shuffled."""
        for start in range(0, count, BLOCK):
            copies = np.tile(self.observed, (min(BLOCK, count - start), 1))
            yield rng.permuted(copies, axis=1)

    def mean_gaps(
        self, features: Sequence[np.ndarray], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """For each of `features` [pairs, d], the distance between the two sides' means.

        Returns [features, 1 + count]: as observed, and then in each permutation.
        """
        values, pairs = np.hstack(features), len(self.pairs)
        sums = np.zeros((len(self.sizes), values.shape[1]), np.float32)
        np.add.at(sums, self.cluster, values - values.mean(axis=0))
        starts = np.cumsum([0] + [feature.shape[1] for feature in features[:-1]])
        squares = self.sizes**2.0

        def gaps_and_errors(is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            new, new_squares = (is_new @ np.column_stack([self.sizes, squares])).T
            # The values are centred, so the reference's sum is minus the new side's.
            lengths = np.sqrt(np.add.reduceat((is_new @ sums) ** 2, starts, axis=1)).T
            variances = new_squares / new**2 + (squares.sum() - new_squares) / (pairs - new) ** 2
            return lengths * (1 / new + 1 / (pairs - new)), np.sqrt(variances)

        gaps, error = gaps_and_errors(self.observed[None])
        # Studentised: where clusters differ in size, so do the permutations' standard errors.
        blocks = map(gaps_and_errors, self.permutations(count, rng))
        return np.hstack([gaps, *(error * np.divide(*block) for block in blocks)])
