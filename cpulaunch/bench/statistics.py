"""Ratios with confidence intervals. Noise on a shared machine multiplies, so all work is on logarithms."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import atan, cos, exp, inf, log, pi, sin, sqrt
from statistics import fmean, variance
from typing import NamedTuple

TAIL = 0.025  # of a two-sided 95% interval
# Either of two equal arms can seem to win, so a winner is held to a smaller tail, and to a gain worth having.
WINNER_TAIL = 0.02
WINNER_MARGIN = 1.01


class Ratio(NamedTuple):
    """An estimate and its interval, which is unbounded after a single round."""

    value: float
    low: float = 0.0
    high: float = inf


def _central_probability(t: float, degrees: int) -> float:
    """Return P(|T| < t) for Student's distribution, by the finite series that whole degrees of freedom allow."""
    angle = atan(t / sqrt(degrees))
    odd = degrees % 2
    term, total = cos(angle) if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / pi * (angle + sin(angle) * total) if odd else sin(angle) * total


@cache
def t_quantile(tail: float, degrees: int) -> float:
    """Return the t that is exceeded with probability `tail`."""
    low, high = 0.0, 1e4
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_probability(middle, degrees) < 1 - 2 * tail else (low, middle)
    return high


def _ratio(mean: float, margin: float) -> Ratio:
    return Ratio(*(exp(max(-700.0, min(700.0, bound))) for bound in (mean, mean - margin, mean + margin)))


def log_ratios(scores: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Pair two arms round by round, which cancels the noise that a round shares."""
    return [log(ours) - log(theirs) for ours, theirs in zip(scores, reference, strict=False)]


def paired_ratio(scores: Sequence[float], reference: Sequence[float], tail: float = TAIL) -> Ratio:
    logs = log_ratios(scores, reference)
    if len(logs) < 2:
        return Ratio(exp(logs[0]))
    return _ratio(fmean(logs), t_quantile(tail, len(logs) - 1) * sqrt(variance(logs) / len(logs)))


def change(now: Sequence[float], before: Sequence[float], tail: float) -> Ratio:
    """Compare two independent runs of logarithms with Welch's interval."""
    difference = fmean(now) - fmean(before)
    if min(len(now), len(before)) < 2:
        return Ratio(exp(difference))
    errors = [(variance(logs) / len(logs), len(logs) - 1) for logs in (now, before)]
    total = sum(error for error, _ in errors)
    degrees = int(1 / sum((error / total) ** 2 / count for error, count in errors)) if total else 1
    return _ratio(difference, t_quantile(tail, max(1, degrees)) * sqrt(total))


def beats(scores: Sequence[float], other: Sequence[float]) -> bool:
    return paired_ratio(scores, other, WINNER_TAIL).low > WINNER_MARGIN


def winner(scores: Mapping[str, Sequence[float]]) -> str | None:
    """Name the arm that clearly beats every other, if one does."""
    for name, ours in scores.items():
        if len(scores) > 1 and all(beats(ours, theirs) for other, theirs in scores.items() if other != name):
            return name
    return None
