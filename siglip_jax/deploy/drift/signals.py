"""Five measures of new pairs against a reference, each with the change that raises an alarm.

A change must be both beyond chance, by a permutation test, and large enough to matter.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from siglip_jax.deploy.drift.balance import balancing_biases, common_batch_size
from siglip_jax.deploy.drift.pool import Pool
from siglip_jax.deploy.drift.sample import Sample
from siglip_jax.errors import require

SIGNALS = ("bias", "match_score", "match_rank", "image_shift", "text_shift")
LEVEL = 0.01
MIN_LEVEL, MAX_LEVEL = 0.001, 0.5

# The smallest changes that matter.
BIAS_FLOOR = 0.25  # in logits
SCORE_FLOOR = 0.25  # in standard deviations of the reference's scores
RANK_FLOOR = 0.02  # as if one caption in 25 were shuffled
SHIFT_FLOOR = 0.1  # in the reference's spreads
ROUNDING = 1e-4

TAIL = 5  # There are enough permutations for this many to pass the limit.
BIAS_PERMUTATIONS = 24  # These are costly, so a t distribution stands in for their tail.
MAX_NEGATIVES = 2048  # the most captions that a picture's own is ranked among


@dataclasses.dataclass(frozen=True)
class Signal:
    change: float
    limit: float  # the largest change, either way, that raises no alarm
    p_value: float
    values: Sequence[np.ndarray] = ()  # the reference's and the new; a shift has no values

    @property
    def fired(self) -> bool:
        return abs(self.change) > self.limit


@dataclasses.dataclass(frozen=True)
class Comparison:
    signals: dict[str, Signal]  # without "bias" if a side has only one caption
    batch_size: int  # of the bias
    level: float

    @property
    def fired(self) -> list[str]:
        return [name for name, signal in self.signals.items() if signal.fired]


def compare(
    reference: Sample, new: Sample, scale: float, bias: float, level: float = LEVEL
) -> Comparison:
    """`level` bounds the chance of any alarm where both samples come from the same data."""
    pool, rng, each = Pool(reference, new), np.random.default_rng(0), level / len(SIGNALS)
    require(
        pool.possible_permutations > TAIL / each,
        f"too few pairs to tell drift from chance: their captions name {len(pool.sizes)} subjects",
    )
    scores, ranks = scale * pool.pairs.cosines() + bias, _match_ranks(pool.pairs, rng)
    towers = [_in_spreads(pool, vectors) for vectors in (pool.pairs.images, pool.pairs.texts)]
    score_gaps, rank_gaps, image_gaps, text_gaps = pool.mean_gaps(
        [scores[:, None], ranks[:, None], *towers], math.ceil(TAIL / each), rng
    )
    signals = {
        "bias": _bias(pool, scale, each, rng),
        "match_score": _mean(pool, scores, score_gaps, SCORE_FLOOR * scores[~pool.is_new].std()),
        "match_rank": _mean(pool, ranks, rank_gaps, RANK_FLOOR),
        "image_shift": _shift(image_gaps),
        "text_shift": _shift(text_gaps),
    }
    measured = {name: signal for name, signal in signals.items() if signal}
    return Comparison(measured, common_batch_size(pool), level)


def _bias(pool: Pool, scale: float, level: float, rng: np.random.Generator) -> Signal | None:
    splits = [pool.observed, *np.concatenate([*pool.permutations(BIAS_PERMUTATIONS, rng)])]
    biases = [[balancing_biases(pool, side, scale, rng) for side in (~s, s)] for s in splits]
    if not all(len(side) for sides in biases for side in sides):
        return None
    change, *permuted = (new.mean() - reference.mean() for reference, new in biases)
    null = stats.t(BIAS_PERMUTATIONS, scale=max(ROUNDING, math.sqrt(np.square(permuted).mean())))
    limit = max(BIAS_FLOOR, float(null.isf(level / 2)))
    return Signal(float(change), limit, float(2 * null.sf(abs(change))), biases[0])


def _mean(pool: Pool, values: np.ndarray, gaps: np.ndarray, floor: float) -> Signal:
    reference, new = values[~pool.is_new], values[pool.is_new]
    change = math.copysign(gaps[0], new.mean() - reference.mean())
    return Signal(change, *_limit_and_p_value(gaps, floor), (reference, new))


def _shift(gaps: np.ndarray) -> Signal:
    # Sampling noise lengthens the distance, at right angles to any true shift.
    floor = math.sqrt(SHIFT_FLOOR**2 + np.square(gaps[1:]).mean())
    return Signal(float(gaps[0]), *_limit_and_p_value(gaps, floor))


def _limit_and_p_value(gaps: np.ndarray, floor: float) -> tuple[float, float]:
    limit = max(floor, np.sort(gaps[1:])[-TAIL], ROUNDING)
    return float(limit), float(np.mean(gaps >= gaps[0]))


def _in_spreads(pool: Pool, vectors: np.ndarray) -> np.ndarray:
    """A spread is the root mean square distance of the reference's vectors from their mean."""
    return vectors / max(0.01, math.sqrt(vectors[~pool.is_new].var(axis=0).sum()))


def _match_ranks(pairs: Sample, rng: np.random.Generator) -> np.ndarray:
    """For each picture, the fraction of other captions that beat its own: ½ for a shuffled one."""
    negatives = pairs[rng.permutation(len(pairs))[:MAX_NEGATIVES]]
    is_other = pairs.caption_ids[:, None] != negatives.caption_ids
    beats = is_other & (pairs.images @ negatives.texts.T > pairs.cosines()[:, None])
    return beats.sum(axis=1) / is_other.sum(axis=1).clip(1)
