"""Lay a series of logged values out as the coordinates of an SVG line chart."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

WIDTH, HEIGHT = 400, 190
LEFT, RIGHT, TOP, BOTTOM = 52, 384, 10, 166  # the edges of the plotted area
MAX_POINTS = 300


Rows = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    number: int  # picks its colour, which is thus the same in every chart
    last: float
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]  # an outline of the extremes that the line averages over


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    note: str
    series: list[Series]
    x_ticks: list[tuple[float, float]]  # (position, value)
    y_ticks: list[tuple[float, float]]


def chart(runs: Mapping[str, Rows], key: str, title: str, note: str) -> Chart | None:
    """`key` against the step, or None if it has no finite value. Rows of one step are averaged."""
    logged = {name: _finite_points(rows, key) for name, rows in runs.items()}
    all_steps, all_values = np.concatenate(list(logged.values()), axis=1)
    if not len(all_steps):
        return None
    # Wide-ranging values, like a loss that starts in the hundreds, would flatten all the rest.
    logarithmic = 0 < 100 * all_values.min() < all_values.max() and not key.startswith("eval/")
    height = np.log10 if logarithmic else np.positive
    x_range, y_range = _span(all_steps, margin=0), _span(height(all_values), margin=0.05)

    def series(number: int, name: str) -> Series:
        steps, values = logged[name]
        xs = np.interp(steps, x_range, (LEFT, RIGHT))
        ys = np.interp(height(values), y_range, (BOTTOM, TOP))
        _, starts = np.unique(steps, return_index=True)
        groups = np.split(
            np.column_stack([xs, ys]), starts[:: math.ceil(len(starts) / MAX_POINTS)][1:]
        )
        x, y = np.array([group.mean(axis=0) for group in groups]).T
        highest, lowest = np.array([(group[:, 1].min(), group[:, 1].max()) for group in groups]).T
        band = _points(x, highest) + _points(x, lowest)[::-1]
        return Series(name, number, values[-1], _points(x, y), band)

    x_ticks = _round_numbers(*x_range, at_least=1)
    y_ticks = _round_numbers(*y_range, at_least=1 if logarithmic else 0)
    return Chart(
        title,
        note,
        [series(number, name) for number, name in enumerate(logged) if logged[name].size],
        x_ticks=_ticks(x_ticks, x_range, (LEFT, RIGHT), labels=x_ticks),
        y_ticks=_ticks(y_ticks, y_range, (BOTTOM, TOP), 10**y_ticks if logarithmic else y_ticks),
    )


def _finite_points(rows: Rows, key: str) -> np.ndarray:
    """[2, n]: steps in rising order, and their values."""
    points = np.array([(row.get("step"), row.get(key)) for row in rows], float).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    return points[np.argsort(points[:, 0], kind="stable")].T


def _span(values: np.ndarray, margin: float) -> tuple[float, float]:
    low, high = values.min(), values.max()
    constant = math.isclose(low, high, rel_tol=1e-4)
    room = (abs(low) / 10 or 1) if constant else margin * (high - low)
    return low - room, high + room


def _round_numbers(low: float, high: float, at_least: float) -> np.ndarray:
    """A few multiples of 1, 2 or 5 times a power of ten, `at_least` apart."""
    rough = max((high - low) / 5, at_least)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return gap * np.arange(math.ceil(low / gap), math.floor(high / gap) + 1)


def _ticks(
    values: np.ndarray, span: tuple[float, float], edges: tuple[int, int], labels: np.ndarray
) -> list[tuple[float, float]]:
    return list(zip(np.interp(values, span, edges).round(1).tolist(), labels, strict=True))


def _points(xs: np.ndarray, ys: np.ndarray) -> list[tuple[float, float]]:
    return list(zip(xs.round(1).tolist(), ys.round(1).tolist(), strict=True))
