"""Flags an abrupt, lasting shift at the bias, which points to a change in the data.

A learned b moves by about the learning rate a step at most, so it cannot jump. What can:

- The balancing bias, b − ln(negative sum / positive sum), at which b would have no gradient.
- Both gradient sums together. Towers that learn fast restore the balance within a few
  steps, but the sums stay high for as long as the new pairs are harder than the old.
- The loss. A mispaired caption adds at most 1 to a gradient sum, but far more to this.

Alarms depend on the logged rows alone, so a resumed run raises the same ones.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from siglip_jax.train.hooks.hook import Hook, Row, Run
from siglip_jax.train.plan import Plan

# A shift has lasted when it spans this many rows and steps. It is set against twice as many.
ROWS, STEPS = 5, 40
BIAS_FLOOR = 1.0  # in logits
RISE_FLOOR = math.log(1.25)  # of the sums and the loss, whose fall is learning, however sudden
NOISES = 2.5  # standard deviations of one row, which is 4.5 standard errors of the shift
NOISE_ROWS = 40

logger = logging.getLogger(__name__)


class BiasWatch(Hook):
    lead_host_only = True

    def on_log(self, run: Run, row: Row) -> None:
        if found := alarm(run.history, row, run.plan):
            logger.warning(describe(found))
            row |= found


def alarm(earlier: Sequence[Row], row: Row, plan: Plan) -> Row:
    """What to add to `row` if it confirms a shift: the first logged step of that, and its size."""
    rows = _undisturbed(earlier, row, plan)
    after = _last(rows, ROWS, STEPS)
    before = _last(rows[: len(rows) - len(after)], 2 * ROWS, 2 * STEPS)
    if not (after and before):
        return {}
    bias, *rises = (_jump(level, len(before), len(after)) for level in _levels(rows))
    if abs(bias) < BIAS_FLOOR and max(rises) < RISE_FLOOR:
        return {}
    bias, sums, loss = (_levels(after).mean(axis=1) - _levels(before).mean(axis=1)).tolist()
    return {
        "alarm/since": after[0]["step"],
        "alarm/bias": bias,
        "alarm/gradient_sums": math.exp(sums),
        "alarm/loss": math.exp(loss),
    }


def describe(row: Row) -> str:
    """A row's alarm in words."""
    sums = row.get("alarm/gradient_sums") or row["alarm/pull"]  # as older runs have stored it
    return (
        f"The data may have changed near step {row['alarm/since']:,}: "
        f"balancing bias {row['alarm/bias']:+.2f}, "
        f"gradient sums × {sums:.2f}, loss × {row['alarm/loss']:.2f}"
    )


def _undisturbed(earlier: Sequence[Row], row: Row, plan: Plan) -> list[Row]:
    """The latest rows, back to an earlier alarm or to a change that the trainer made itself."""
    rows, later, regime = [], row, _regime(row, plan)
    for one in [row, *earlier[: -3 * STEPS - 1 : -1]]:
        # The rate rises in the warm-up, and when a resume stretches the schedule.
        rate_rose = one.get("learning_rate", 0) < later.get("learning_rate", 0)
        if rate_rose or _regime(one, plan) != regime or "alarm/since" in one:
            break
        later = one
        if all(0 < (one.get(key) or 0) < math.inf for key in ("gradient_balance", "loss")):
            rows.append(one)
    return rows[::-1]


def _regime(row: Row, plan: Plan) -> tuple[float, ...]:
    finished = row["step"] - 1
    resets = plan.objective.lead.resets_before(finished)
    return row["batch_size"], resets, plan.at(finished).config.patch_drop


def _last(rows: list[Row], count: int, steps: int) -> list[Row]:
    """The fewest last rows that number `count` and span `steps`, or none."""
    for length in range(count, len(rows) + 1):
        if rows[-1]["step"] - rows[-length]["step"] + 1 >= steps:
            return rows[-length:]
    return []


def _levels(rows: list[Row]) -> np.ndarray:
    """[3, rows]: the balancing bias, and the logarithms of the gradient sums and the loss."""
    keys = "bias", "negative_gradient", "positive_gradient", "loss"
    bias, negative, positive, loss = np.array([[row[key] for key in keys] for row in rows]).T
    balancing = bias - np.log(-negative / positive)
    return np.stack([balancing, np.log(negative - positive), np.log(loss)])


def _jump(values: np.ndarray, before: int, after: int) -> float:
    """How far the last `after` values lie from the `before` ahead of them. It is 0 unless the
    shift holds throughout, and neither noise nor the trend so far explains it."""
    old = values[-after - before : -after]
    shifts = values[-after:] - old.mean()
    size, direction = abs(shifts.mean()), np.sign(shifts.mean())
    holds = all(direction * np.median(part) > size / 2 for part in np.array_split(shifts, ROWS))
    early, late = (half.mean() for half in np.array_split(old, 2))
    noise = np.diff(values[:-after][-max(before, NOISE_ROWS) :]).std() / math.sqrt(2)
    # The trend is carried on to the middle of `after`.
    trend = max(0, direction * (late - early)) * (before + after) / before
    is_abrupt = size - trend > max(NOISES * noise, trend)
    return direction * size if holds and is_abrupt else 0.0
