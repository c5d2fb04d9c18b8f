"""Estimate the capacity of any number of workers from that of a measured number.

Workers that share their requests can each be kept busier than one alone, since a burst finds another that is free.
Erlang's formula for such a queue says by how much. Its one unknown, how long a request may wait, is chosen so that the
formula gives the measured capacity.
"""

from bisect import bisect_left
from math import exp, log
from typing import NamedTuple

from cpulaunch.core.model import MAX_WORKERS

_BUSIEST = 0.98  # Noise can put a capacity above the throughput, where the formula has no answer.


def _chance_of_waiting(workers: int, utilisation: float) -> float:
    """Return the chance that a request finds every worker busy (Erlang's C formula)."""
    all_busy = 1.0
    for count in range(1, workers + 1):
        all_busy = workers * utilisation * all_busy / (count + workers * utilisation * all_busy)
    return all_busy / (1 - utilisation * (1 - all_busy))


class Model(NamedTuple):
    """A model says which rates a number of workers holds."""

    worker_throughput: float
    allowed_wait: float  # in service times
    late_share: float  # of the requests, which may be slower than the limit

    def holds(self, workers: int, rate: float) -> bool:
        utilisation = rate / workers / self.worker_throughput
        if utilisation >= 1:
            return False
        waits_too_long = exp(-self.allowed_wait * workers * (1 - utilisation))
        return _chance_of_waiting(workers, utilisation) * waits_too_long <= self.late_share

    def workers_for(self, rate: float) -> int:
        """Return the fewest workers that hold `rate`, or one more than a launch can have."""
        return 1 + bisect_left(range(1, MAX_WORKERS + 1), True, key=lambda workers: self.holds(workers, rate))


def fitted(workers: int, capacity: float, throughput: float, percentile: float) -> Model:
    """Return the model that gives `workers` this capacity. If that is 0, the model lets no request wait."""
    throughput, late_share = max(throughput, capacity / _BUSIEST), 1 - percentile / 100
    utilisation = capacity / throughput
    waiting = max(late_share, _chance_of_waiting(workers, utilisation))
    return Model(throughput / workers, log(waiting / late_share) / (workers * (1 - utilisation)), late_share)
