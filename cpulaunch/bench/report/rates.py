"""What every report says of the built-in client's capacity, and of latency against rate."""

from math import log
from typing import NamedTuple

from cpulaunch.bench.measure import Sample
from cpulaunch.bench.results import Results, mean_of_known

_ROWS = 8


class Point(NamedTuple):
    rate: float
    latency: float | None  # None if requests failed
    percentile: int
    requests: int


def percentile(results: Results) -> str:
    return f"p{results.percentile:g}" if results.percentile else "latency"


def _points(samples: list[Sample]) -> list[Point]:
    steps = sorted((step for sample in samples for step in sample.steps), key=lambda step: step["rate"])
    return [
        Point(one["rate"], None if one["failed"] else one["latency"], one["percentile"], one["requests"])
        for one in steps
    ]


def curves(results: Results) -> dict[str, list[Point]]:
    """Return the (rate, latency) points of each arm that ran in rounds, or if none did, of `tune`'s candidates."""
    names = results.scores or results.explored
    found = {name: _points([*results.explored.get(name, ()), *results.samples.get(name, ())]) for name in names}
    return {name: points for name, points in found.items() if points and results.measure.finds_capacity}


def binned(points: list[Point]) -> list[Point]:
    """Merge the points with similar rates, so that they fit in a few rows."""
    width = max(0.04, log(points[-1].rate / points[0].rate) / (_ROWS - 0.5))
    bins: dict[int, list[Point]] = {}
    for point in points:
        bins.setdefault(int(log(point.rate / points[0].rate) / width), []).append(point)
    return [
        Point(
            mean_of_known(one.rate for one in alike) or 0.0,
            mean_of_known(one.latency for one in alike) if all(one.latency for one in alike) else None,
            min(one.percentile for one in alike),
            sum(one.requests for one in alike),
        )
        for alike in bins.values()
    ]
