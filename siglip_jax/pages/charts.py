"""Lay values out as the coordinates of an SVG chart: curves, histograms or dots."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


class _Axis(NamedTuple):
    span: tuple[float, float]  # of the values
    edges: tuple[int, int]  # where its ends are drawn

    def place(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.span, self.edges)

    def ticks(self, at_least: float = 0) -> list[tuple[float, float]]:
        """At a few multiples of 1, 2 or 5 times a power of ten, `at_least` apart."""
        low, high = self.span
        rough = max((high - low) / 5, at_least)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        values = gap * np.arange(math.ceil(low / gap), math.floor(high / gap) + 1)
        return list(zip(self.place(values).round(1).tolist(), values, strict=True))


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
    across = _Axis(_span(all_steps, margin=0), (LEFT, RIGHT))
    up = _Axis(_span(height(all_values), margin=0.05), (BOTTOM, TOP))

    def series(number: int, name: str) -> Series:
        steps, values = logged[name]
        points = np.column_stack([across.place(steps), up.place(height(values))])
        _, starts = np.unique(steps, return_index=True)
        groups = np.split(points, _thinned(starts)[1:])
        x, y = np.array([group.mean(axis=0) for group in groups]).T
        highest, lowest = np.array([(group[:, 1].min(), group[:, 1].max()) for group in groups]).T
        band = _points(x, highest) + _points(x, lowest)[::-1]
        return Series(name, number, _points(x, y), band, last=values[-1])

    return Chart(
        title,
        note,
        [series(number, name) for number, name in enumerate(logged) if logged[name].size],
        x_ticks=across.ticks(at_least=1),
        y_ticks=[(y, 10**power) for y, power in up.ticks(1)] if logarithmic else up.ticks(),
        marks=across.place(np.array(marks)).round(1).tolist(),
    )


def histograms(groups: Mapping[str, np.ndarray], title: str, note: str) -> Chart:
    """How each group's values are spread, in per cent of that group."""
    across = _Axis(_span(np.concatenate(list(groups.values())), margin=0.001), (LEFT, RIGHT))
    percents = [100 * np.histogram(v, BINS, across.span)[0] / len(v) for v in groups.values()]
    up = _Axis((0, 1.05 * np.max(percents)), (BOTTOM, TOP))
    xs = np.linspace(LEFT, RIGHT, BINS + 1).repeat(2)
    outlines = [_points(xs, up.place(np.pad(bars.repeat(2), 1))) for bars in percents]
    series = [Series(name, n, outlines[n], outlines[n]) for n, name in enumerate(groups)]
    return Chart(title, note, series, across.ticks(), up.ticks())


def scatter(groups: Mapping[str, np.ndarray], title: str, note: str) -> Chart:
    """Each group's points [n, 2] as dots; of many, an evenly spaced few hundred."""
    shown = [_thinned(points) for points in groups.values()]
    x_span, y_span = (_span(values, margin=0.05) for values in np.concatenate(shown).T)
    across, up = _Axis(x_span, (LEFT, RIGHT)), _Axis(y_span, (BOTTOM, TOP))
    dots = [_points(across.place(points[:, 0]), up.place(points[:, 1])) for points in shown]
    series = [Series(name, n, dots=dots[n]) for n, name in enumerate(groups)]
    return Chart(title, note, series, across.ticks(), up.ticks())


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / MAX_POINTS)]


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


def _points(xs: np.ndarray, ys: np.ndarray) -> list[tuple[float, float]]:
    return list(zip(xs.round(1).tolist(), ys.round(1).tolist(), strict=True))
