"""Tell a real change in a series of nights from the noise within a run and between runs. All is in logarithms."""

from collections.abc import Sequence
from itertools import pairwise
from math import log, sqrt
from statistics import fmean, median
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.statistics import Ratio

_RECENT_NIGHTS = 10
_DRIFT_NIGHTS = 4
_ONE_ROUND_NOISE = 0.1  # assumed, since one round cannot show its own
_PRIOR_NIGHTS = 5  # the assumed noise between nights counts as much as this many measured ones
_PRIOR_DEGREES = 100  # The assumed noise counts as nearly exact, or the first comparison could catch little.
_OUTLIER = 4.5  # medians, which is 3 standard deviations
_GAIN = log(1.15)


class Level(NamedTuple):
    """A level is one night's mean, with the variance of that mean over the night's rounds."""

    mean: float
    variance: float  # of the mean
    degrees: int
    regressed: bool


def level(logs: Sequence[float], regressed: bool = False) -> Level:
    if len(logs) < 2:
        return Level(logs[0], _ONE_ROUND_NOISE**2, _PRIOR_DEGREES, regressed)
    logs = statistics.without_outliers(logs)
    mean = fmean(logs)
    degrees = len(logs) - 1
    variance = sum((value - mean) ** 2 for value in logs) / degrees
    return Level(mean, variance / len(logs), degrees, regressed)


class Trend:
    """A trend holds one quantity's earlier nights, oldest first. `prior` is the assumed noise between nights."""

    def __init__(self, nights: Sequence[Level], prior: float) -> None:
        self._comparable = _since_last_shift(nights)
        self.recent = self._comparable[-_RECENT_NIGHTS:]
        self._between = _variance_between(nights, prior)
        self._between_degrees = _PRIOR_DEGREES + len(nights)

    @property
    def noise(self) -> float:
        return sqrt(self._between)

    def change(self, tonight: Level, tail: float) -> Ratio:
        """Compare tonight with the recent nights."""
        return self._difference([tonight], self.recent, tail)

    def drift(self, tonight: Level, tail: float) -> tuple[Ratio, int] | None:
        """Compare the last few nights with the best few before them. Also return how many nights ago those were.

        A slow drift lowers the recent nights too, so `change` may never see it.
        """
        series = [*self._comparable, tonight]
        starts = range(0, len(series) - 2 * _DRIFT_NIGHTS + 1, _DRIFT_NIGHTS)
        if not starts:
            return None
        stretches = {start: series[start : start + _DRIFT_NIGHTS] for start in starts}
        best = max(stretches, key=lambda start: _mean(stretches[start]))
        # The best of several stretches is partly luck, so they divide the tail among them.
        change = self._difference(series[-_DRIFT_NIGHTS:], stretches[best], tail / len(stretches))
        return change, len(series) - 1 - best

    def _difference(self, now: Sequence[Level], before: Sequence[Level], tail: float) -> Ratio:
        parts = [(self._between * (1 / len(now) + 1 / len(before)), self._between_degrees)]
        for nights in now, before:
            parts += [(night.variance / len(nights) ** 2, night.degrees) for night in nights]
        return statistics.welch_ratio(_mean(now) - _mean(before), parts, tail)


def _mean(nights: Sequence[Level]) -> float:
    return fmean(night.mean for night in nights)


def _since_last_shift(nights: Sequence[Level]) -> Sequence[Level]:
    """Return the nights since the standard last changed: by an accepted regression, or by a gain that lasted."""
    for index in range(len(nights) - 1, 0, -1):
        if nights[index].regressed or _begins_a_gain(nights, index):
            return nights[index:]
    return nights


def _begins_a_gain(nights: Sequence[Level], index: int) -> bool:
    """Return whether this night and the next are both clearly faster than those before. One alone may be luck."""
    before, after = nights[max(0, index - 3) : index], nights[index : index + 2]
    return len(after) == 2 and min(one.mean for one in after) - max(one.mean for one in before) > _GAIN


def _variance_between(nights: Sequence[Level], prior: float) -> float:
    """Estimate the variance between nights. It uses the steps between neighbours, so that a drift is not noise."""
    pairs = list(pairwise(nights))
    steps = [abs(later.mean - earlier.mean) for earlier, later in pairs]
    largest = _OUTLIER * median([prior, prior, *steps])  # A greater step is a change in the program.
    total = sum(min(step, largest) ** 2 for step in steps) / 2
    within = sum(earlier.variance + later.variance for earlier, later in pairs) / 2
    return (_PRIOR_NIGHTS * prior**2 + max(0.0, total - within)) / (_PRIOR_NIGHTS + len(steps))
