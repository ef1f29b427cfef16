"""The arithmetic of int8 layers: what to round, how, and what that costs in accuracy.

Weights have a step for each output channel. Activations have one for each row (a token), found
at run time, so nothing is ever clipped and no input affects another.
"""

from typing import NamedTuple

import numpy as np

TINY = 1e-12  # the step of a row or column of zeros
ZERO_POINTS = range(8, 256, 8)


class Rounded(NamedTuple):
    levels: np.ndarray  # int8 [in, out]
    steps: np.ndarray  # [out]

    def restored(self) -> np.ndarray:
        return self.levels * self.steps


class Product(NamedTuple):
    """x·W as round(x·gains)·round(W / gains)."""

    gains: np.ndarray  # [in]
    kernel: Rounded
    zero_point: int  # of the uint8 activations
    error: float  # squared, relative to the exact product, and averaged over sample rows


def round_columns(matrix: np.ndarray, *, for_integer_product: bool = False) -> Rounded:
    """To int8, symmetrically.

    An x86 processor without VNNI adds each two neighbouring uint8 × int8 products in 16 bits,
    and saturates. For an integer product, then, no two such weights add up to more than 128,
    since 255 · 128 fits. That costs far less than the usual remedy of seven-bit weights.
    """
    peaks = np.maximum(matrix.max(0), -matrix.min(0))
    if for_integer_product:
        pair_sums = matrix[:-1:2] + matrix[1::2]
        peaks = np.maximum(peaks, np.abs(pair_sums).max(0, initial=0))
    steps = np.maximum(peaks / 127, TINY)
    scaled = matrix / steps
    return Rounded(np.rint(scaled, out=scaled).astype(np.int8), steps)


def plan_product(rows: np.ndarray, kernel: np.ndarray) -> Product:
    """For inputs like the sample `rows`.

    Smoothing (SmoothQuant, arXiv 2211.10438) shifts half of each outlier channel's size into the
    kernel. The rows are first made equally long, so that a few huge tokens do not decide it.
    """
    directions = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY)
    gains = np.sqrt(_channel_sizes(kernel.T) / _channel_sizes(directions))
    rounded = round_columns(kernel / gains[:, None], for_integer_product=True)
    smooth = rows * gains
    highs, lows = smooth.max(1, keepdims=True), smooth.min(1, keepdims=True)

    def steps(zero_point: int) -> np.ndarray:
        return np.maximum(highs / (255 - zero_point), lows / -zero_point).clip(TINY)

    zero_point = min(ZERO_POINTS, key=lambda point: np.log(steps(point)).mean())
    columns = slice(None, None, -(-kernel.shape[1] // 128))  # enough to measure the error
    exact = rows @ kernel[:, columns]
    levels = np.rint(smooth / steps(zero_point)) @ rounded.levels[:, columns]
    errors = np.square(levels * steps(zero_point) * rounded.steps[columns] - exact).sum(1)
    error = np.mean(errors / np.square(exact).sum(1).clip(TINY))
    return Product(gains, rounded, zero_point, float(error))


def _channel_sizes(rows: np.ndarray) -> np.ndarray:
    """With a floor, for channels that are quiet in the sample and may not stay so."""
    sizes = np.sqrt(np.square(rows).mean(0))
    return sizes / max(sizes.mean(), TINY) + 0.1
