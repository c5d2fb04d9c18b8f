"""Decide from the layouts measured so far how many cores a rate needs, and which layout to measure next."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from cpulaunch.bench.tune import queueing
from cpulaunch.core.model import MAX_WORKERS

_LEAST_GAIN = 1.15  # in throughput from twice the workers; with less, something other than cores limits the server


class Layout(NamedTuple):
    workers: int
    cores_each: int

    @property
    def cores(self) -> int:
        return self.workers * self.cores_each


class Measured(NamedTuple):
    """What the trials of one layout found. Rates are in requests a second."""

    layout: Layout
    capacity: float  # 0 if no rate held
    interval: tuple[float, float]
    throughput: float  # 0 if even requests that come one by one are too slow
    trials: int = 1
    client_bound: bool = False


class Demand(NamedTuple):
    rate: float
    percentile: float = 99
    workers_share_requests: bool = True  # False where each request is tied to one worker


class Answer(NamedTuple):
    """An answer is a layout that holds the rate. It is an estimate unless `basis` is that same layout."""

    layout: Layout
    basis: Measured
    fewest_workers: int
    most_workers: int

    @property
    def is_measured(self) -> bool:
        return self.layout == self.basis.layout


def _workers_for(demand: Demand, basis: Measured, capacity: float) -> int:
    """Estimate the workers that the demand needs, supposing that the measured ones have this capacity."""
    if demand.workers_share_requests:
        model = queueing.fitted(basis.layout.workers, capacity, basis.throughput, demand.percentile)
        return model.workers_for(demand.rate)
    return ceil(basis.layout.workers * demand.rate / capacity) if capacity else MAX_WORKERS + 1


def _estimate(demand: Demand, basis: Measured) -> Answer:
    """Estimate from a layout that misses the rate. The top of the range counts on no gain from shared requests."""
    low, high = basis.interval
    workers = max(basis.layout.workers + 1, _workers_for(demand, basis, basis.capacity))
    fewest = _workers_for(demand, basis, high) if high else ceil(basis.layout.workers * demand.rate / basis.throughput)
    most = _workers_for(demand._replace(workers_share_requests=False), basis, low) if low else workers
    return Answer(basis.layout._replace(workers=workers), basis, min(fewest, workers), max(most, workers))


def stalled(measured: Sequence[Measured]) -> list[Measured]:
    """List the layouts that answer hardly more requests than one with at most half as many of the same workers."""
    return [
        one
        for one in measured
        if one.throughput and not one.client_bound
        if any(
            other.layout.cores_each == one.layout.cores_each
            and 2 * other.layout.workers <= one.layout.workers
            and one.throughput < _LEAST_GAIN * other.throughput
            for other in measured
        )
    ]


def _answers(demand: Demand, measured: Sequence[Measured]) -> list[Answer]:
    """List the layouts that held the rate, and for each size of worker an estimate if its smaller layouts missed."""
    answers = []
    for size in {one.layout.cores_each for one in measured}:
        alike = sorted(one for one in measured if one.layout.cores_each == size and one.throughput)
        held = next((one for one in alike if one.capacity >= demand.rate), None)
        missed = [one for one in alike if not held or one.layout < held.layout]
        # Where the client was the bottleneck, a miss says little about the server.
        missed = [one for one in missed if not one.client_bound] or missed[:1]
        if held:
            answers.append(Answer(held.layout, held, held.layout.workers, held.layout.workers))
        if missed and missed[-1] not in stalled(missed):
            answers.append(_estimate(demand, missed[-1]))
    return [answer for answer in answers if answer.layout.workers <= MAX_WORKERS]


def _cost(answer: Answer) -> tuple[int, bool, int]:
    """Return a sort key: fewer cores, then measured, then fewer workers, each of which holds a model."""
    return answer.layout.cores, not answer.is_measured, answer.layout.workers


def best_answer(demand: Demand, measured: Sequence[Measured]) -> Answer | None:
    """Return the fewest cores that were seen to hold the rate. If none were, return the lowest estimate."""
    # A server that has stopped gaining from more workers gives no ground for an estimate.
    answers = [answer for answer in _answers(demand, measured) if answer.is_measured or not stalled(measured)]
    return min(answers, key=lambda answer: (not answer.is_measured, _cost(answer)), default=None)


def layouts_to_measure(
    demand: Demand, measured: Sequence[Measured], most_workers: Mapping[int, int], rounds: int
) -> list[Layout]:
    """List the layouts that need another trial, the most useful first. The search is over when there are none.

    `most_workers` says how many workers fit this machine, for each number of cores that a worker may have.
    """
    known = {one.layout: one for one in measured}
    answers = sorted(_answers(demand, measured), key=_cost)
    held = next((answer for answer in answers if answer.is_measured), None)
    wanted = [Layout(1, size) for size in most_workers]
    for answer in answers[:1]:  # It is tried with as many of its workers as fit.
        size = answer.layout.cores_each
        wanted.append(Layout(min(answer.layout.workers, most_workers[size]), size))
    if held:  # One worker fewer must be seen to miss the rate.
        wanted.append(held.layout._replace(workers=held.layout.workers - 1))
        wanted = [layout for layout in wanted if 0 < layout.cores < held.layout.cores]
    untried = [layout for layout in dict.fromkeys(wanted) if layout not in known]

    def is_unsure(one: Measured) -> bool:
        return not held or one.trials < 2 or one.interval[0] <= demand.rate <= one.interval[1]

    best = best_answer(demand, measured)
    deciding = [best.basis] if best else []
    if held and (smaller := known.get(held.layout._replace(workers=held.layout.workers - 1))):
        deciding.append(smaller)
    again = sorted((one for one in deciding if one.trials < rounds and is_unsure(one)), key=lambda one: one.trials)
    return untried + [one.layout for one in again]
