"""Ratios with confidence intervals. Noise on a shared machine multiplies, so all work is on logarithms."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import atan, ceil, cos, exp, floor, inf, log, pi, sin, sqrt
from statistics import fmean, median, variance
from typing import NamedTuple

TAIL = 0.025  # of a two-sided 95% interval
# Either of two equal arms can seem to win, so a winner is held to a smaller tail, and to a gain worth having.
WINNER_TAIL = 0.02
WINNER_MARGIN = 1.01
_CHANCE_OF_NO_TAIL = 0.01  # that none of the requests is from beyond the percentile
_LARGEST_LOG = 700.0  # exp() overflows a little past this
_LEAST_OUTLIER = log(1.25)
_OUTLIER_DEVIATIONS = 6  # median deviations, which is 4 standard ones
_ROUNDS_PER_OUTLIER = 5
_MOST_DEGREES = 100  # More would hardly change t, and take longer.


class Ratio(NamedTuple):
    """An estimate and its interval, which is unbounded after a single round."""

    value: float
    low: float = 0.0
    high: float = inf

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low if self.low else inf)

    def is_loss(self, percent: float) -> bool:
        """Return whether the ratio is more than `percent` below 1, and noise cannot explain that."""
        return self.high < 1 and self.value < 1 - percent / 100


def fall_of_inverse(rise: float) -> float:
    """Return by how many percent 1 / x falls when x rises by this many. A latency is compared by its inverse.

    >>> fall_of_inverse(25)
    20.0
    """
    return rise / (1 + rise / 100)


def percentile(ascending: Sequence[float], percent: float) -> float:
    return ascending[max(0, ceil(len(ascending) * percent / 100) - 1)]


def requests_for(percent: float) -> int:
    """Count the requests that a percentile needs.

    >>> requests_for(99), supported_percentile(459), supported_percentile(458), supported_percentile(60)
    (459, 99, 98, 92)
    """
    return ceil(log(_CHANCE_OF_NO_TAIL) / log(percent / 100))


def supported_percentile(requests: int) -> int:
    return min(99, floor(100 * exp(log(_CHANCE_OF_NO_TAIL) / requests)))


def _central_probability(t: float, degrees: int) -> float:
    """Return P(|T| < t) for Student's distribution, by the finite series that whole degrees of freedom allow."""
    angle = atan(t / sqrt(degrees))
    if degrees % 2 == 0:
        return sin(angle) * _cosine_series(angle, 0, degrees)
    return 2 / pi * (angle + sin(angle) * _cosine_series(angle, 1, degrees))


def _cosine_series(angle: float, first_power: int, degrees: int) -> float:
    total = 0.0
    term = cos(angle) ** first_power
    for power in range(first_power, degrees - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return total


@cache
def t_quantile(tail: float, degrees: int) -> float:
    """Return the t that is exceeded with probability `tail`."""
    low, high = 0.0, 1e4
    for _ in range(30):
        middle = (low + high) / 2
        if _central_probability(middle, degrees) < 1 - 2 * tail:
            low = middle
        else:
            high = middle
    return high


def _bounded_exp(logarithm: float) -> float:
    return exp(max(-_LARGEST_LOG, min(_LARGEST_LOG, logarithm)))


def _ratio(mean: float, margin: float) -> Ratio:
    return Ratio(_bounded_exp(mean), _bounded_exp(mean - margin), _bounded_exp(mean + margin))


def log_ratios(scores: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Return log(score / reference) for each round. Pairing them cancels the noise that is common to a round."""
    return [log(ours) - log(theirs) for ours, theirs in zip(scores, reference, strict=False)]


def without_outliers(logs: Sequence[float]) -> list[float]:
    """Return the values without rare outliers, which would widen the interval until it hid any loss."""
    middle = median(logs)
    limit = max(_LEAST_OUTLIER, _OUTLIER_DEVIATIONS * median(abs(value - middle) for value in logs))
    kept = [value for value in logs if abs(value - middle) <= limit]
    return kept if len(logs) - len(kept) <= len(logs) // _ROUNDS_PER_OUTLIER else list(logs)


def paired_ratio(scores: Sequence[float], reference: Sequence[float], tail: float = TAIL) -> Ratio:
    return mean_ratio(log_ratios(scores, reference), tail)


def mean_ratio(logs: Sequence[float], tail: float) -> Ratio:
    if len(logs) < 2:
        return Ratio(exp(logs[0]))
    standard_error = sqrt(variance(logs) / len(logs))
    return _ratio(fmean(logs), t_quantile(tail, len(logs) - 1) * standard_error)


def welch_ratio(difference: float, parts: Sequence[tuple[float, int]], tail: float) -> Ratio:
    """Put an interval around a difference of logarithms whose error has independent (variance, degrees) parts."""
    total = sum(part for part, _ in parts)
    degrees = 1 / sum((part / total) ** 2 / part_degrees for part, part_degrees in parts)
    whole, fraction = divmod(max(1, min(_MOST_DEGREES, degrees)), 1)
    # From one degree to two t falls tenfold, so rounding down would hide a large loss.
    t = t_quantile(tail, int(whole)) ** (1 - fraction) * t_quantile(tail, int(whole) + 1) ** fraction
    return _ratio(difference, t * sqrt(total))


def beats(scores: Sequence[float], other: Sequence[float]) -> bool:
    return paired_ratio(scores, other, WINNER_TAIL).low > WINNER_MARGIN


def winner(scores: Mapping[str, Sequence[float]]) -> str | None:
    """Name the arm that clearly beats every other, if one does."""
    for name, ours in scores.items():
        rivals = [theirs for other, theirs in scores.items() if other != name]
        if rivals and all(beats(ours, theirs) for theirs in rivals):
            return name
    return None
