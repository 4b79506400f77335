"""Decide whether a curve has just dropped by more than its noise.

The latest segment of the curve is compared with the segment before it. If the curve is flat or rising, the latest
values are no worse than a random sample from both segments together, which bounds the probability of a low mean.
"""

import math
from array import array
from typing import NamedTuple

import numpy as np

# The earlier segment is this many times as long as the latest. A short one finds a drop just after a rise; a long
# one finds a short or shallow drop from a plateau.
RATIOS = (1, 2, 5)
# The G statistic must exceed BASE_THRESHOLD + THRESHOLD_GROWTH * log(curve length / segment length), since a longer
# curve has more opportunities for a false positive. benchmarks/wobble_rates.py measures the rates.
BASE_THRESHOLD, THRESHOLD_GROWTH = 11.0, 3.0


class Drop(NamedTuple):
    """The index at which the curve dropped, and the length of the segment that showed it."""

    start: int
    span: int


class DipFinder:
    """Hold a growing curve, and test its end for a drop.

    :param window: The segments are half a window long, one window, two, four and so on.
    """

    def __init__(self, window: int) -> None:
        self.window = window
        self.values = array("d")
        # Prefix sums, relative to the first value, give any segment's mean and variance in constant time.
        self._sums, self._squares = array("d", [0.0]), array("d", [0.0])
        # Each segment is tested 4 to 8 times in its own length, so all the tests together cost a constant per value.
        spans = sorted({math.ceil(window * 2**power / 2) for power in range(48)})
        # The squared z-score of n values is at most n - 1, so the shortest segments need no test at all.
        ratios = {span: [ratio for ratio in RATIOS if (1 + ratio) * span - 1 >= BASE_THRESHOLD] for span in spans}
        self._spans = [(span, 2 ** max(0, span.bit_length() - 3), ratios[span]) for span in spans if ratios[span]]

    def append_value(self, value: float) -> None:
        """Add the curve's next value."""
        self.values.append(value)
        value -= self.values[0]
        self._sums.append(self._sums[-1] + value)
        self._squares.append(self._squares[-1] + value * value)

    def get_mean(self, stop: int, span: int) -> float:
        """Return the mean of the ``span`` values before index ``stop``."""
        return self.values[0] + (self._sums[stop] - self._sums[stop - span]) / span

    def find_drop(self, earliest: int) -> Drop | None:
        """Return the drop that the latest values show, if any began at index ``earliest`` or later."""
        n, sums, squares = len(self.values), self._sums, self._squares
        for span, stride, ratios in self._spans:
            split = n - span
            if n % stride or split < span or split < earliest:
                break
            latest = (sums[n] - sums[split]) / span
            for ratio in ratios:
                start = split - ratio * span if split > ratio * span else 0
                size = n - start
                mean = (sums[n] - sums[start]) / size
                if mean - latest <= 1e-9 * abs(mean):
                    continue
                # The squared z-score is close to the evidence and far cheaper, so it rejects nearly every segment.
                variance = (squares[n] - squares[start]) / size - mean * mean
                if (mean - latest) ** 2 * size * span / (size - span) < BASE_THRESHOLD * variance:
                    continue
                threshold = BASE_THRESHOLD + THRESHOLD_GROWTH * math.log(n / span)
                pool = np.array(self.values[start:])
                if compute_evidence(pool, span) > threshold:
                    min_index = max(earliest, span, split - span + 1)
                    return Drop(min_index + _find_change_point(pool, min_index - start), span)
        return None


def compute_evidence(pool: np.ndarray, span: int) -> float:
    """Return -2 log of the likelihood ratio against the last ``span`` values being a random sample from ``pool``.

    A z-test would mistake a few consecutive rare failures for a drop. So, as in Bennett's inequality, the pool is
    replaced by the two-valued one that is likeliest to give a low mean, with the same mean, variance and minimum. What
    remains is a G-test of two failure rates.
    """
    # One outlier would otherwise set the variance and the minimum, and hide a drop among the rest.
    low, high = np.sort(pool)[[span // 8, -1 - span // 8]]
    heights = np.clip(pool, low, high) - low
    if heights[-span:].mean() >= heights.mean():
        return 0.0
    heights /= heights.max()
    success = np.dot(heights, heights) / heights.sum()
    rate = heights.mean() / success
    parts = heights[:-span], heights[-span:]
    return 2 * sum(len(part) * _compute_kl_divergence(min(1.0, part.mean() / success), rate) for part in parts)


def _compute_kl_divergence(q: float, p: float) -> float:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    return sum(a * math.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a > 0)


def _find_change_point(pool: np.ndarray, min_index: int) -> int:
    """Return how far past index ``min_index`` a single step down fits ``pool`` best, by least squares."""
    before = np.arange(min_index, len(pool))
    fit = np.cumsum((pool - pool.mean()) / pool.std())[before - 1] / np.sqrt(before * (len(pool) - before))
    # The tolerance keeps ties as ties when the curve is shifted or scaled.
    return int(np.argmax(fit >= fit.max() - 1e-6))
