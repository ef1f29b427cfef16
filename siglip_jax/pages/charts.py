"""Lay values out as the coordinates of an SVG chart: curves, histograms or dots."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

WIDTH, HEIGHT = 400, 190
LEFT, RIGHT, TOP, BOTTOM = 52, 384, 10, 166  # the edges of the plotted area
MAX_POINTS = 300
BINS = 24


Rows = Sequence[Mapping[str, Any]]
Points = Sequence[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    number: int  # picks its colour, which is thus the same in every chart
    line: Points = ()
    band: Points = ()  # shaded: the extremes that a curve averages over, or a histogram's area
    dots: Points = ()
    last: float | None = None  # a curve's last value


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    note: str
    series: list[Series]
    x_ticks: list[tuple[float, float]]  # (position, value)
    y_ticks: list[tuple[float, float]]
    marks: Sequence[float] = ()  # the positions of upright lines


def chart(
    runs: Mapping[str, Rows], key: str, title: str, note: str, marks: Sequence[int] = ()
) -> Chart | None:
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
        return Series(name, number, _points(x, y), band, last=values[-1])

    x_ticks = _round_numbers(*x_range, at_least=1)
    y_ticks = _round_numbers(*y_range, at_least=1 if logarithmic else 0)
    return Chart(
        title,
        note,
        [series(number, name) for number, name in enumerate(logged) if logged[name].size],
        x_ticks=_ticks(x_ticks, x_range, (LEFT, RIGHT), labels=x_ticks),
        y_ticks=_ticks(y_ticks, y_range, (BOTTOM, TOP), 10**y_ticks if logarithmic else y_ticks),
        marks=np.interp(marks, x_range, (LEFT, RIGHT)).round(1).tolist(),
    )


def histograms(groups: Mapping[str, np.ndarray], title: str, note: str) -> Chart:
    """How each group's values are spread, in per cent of that group."""
    x_range = _span(np.concatenate(list(groups.values())), margin=0.001)
    shares = [100 * np.histogram(v, BINS, x_range)[0] / len(v) for v in groups.values()]
    y_range = 0, 1.05 * np.max(shares)
    xs = np.linspace(LEFT, RIGHT, BINS + 1).repeat(2)
    outlines = [
        _points(xs, np.interp(np.pad(share.repeat(2), 1), y_range, (BOTTOM, TOP)))
        for share in shares
    ]
    series = [Series(name, n, outlines[n], outlines[n]) for n, name in enumerate(groups)]
    return Chart(title, note, series, *_linear_axes(x_range, y_range))


def scatter(groups: Mapping[str, np.ndarray], title: str, note: str) -> Chart:
    """Each group's points [n, 2] as dots; of many, an evenly spaced few hundred."""
    shown = [points[:: math.ceil(len(points) / MAX_POINTS)] for points in groups.values()]
    x_range, y_range = (_span(values, margin=0.05) for values in np.concatenate(shown).T)
    dots = [
        _points(
            np.interp(points[:, 0], x_range, (LEFT, RIGHT)),
            np.interp(points[:, 1], y_range, (BOTTOM, TOP)),
        )
        for points in shown
    ]
    series = [Series(name, n, dots=dots[n]) for n, name in enumerate(groups)]
    return Chart(title, note, series, *_linear_axes(x_range, y_range))


def _linear_axes(
    x_range: tuple[float, float], y_range: tuple[float, float]
) -> tuple[list[tuple[float, float]], list[tuple[float, float]]]:
    xs, ys = _round_numbers(*x_range, at_least=0), _round_numbers(*y_range, at_least=0)
    return _ticks(xs, x_range, (LEFT, RIGHT), xs), _ticks(ys, y_range, (BOTTOM, TOP), ys)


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
