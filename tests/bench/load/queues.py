"""Simulated queues, as a stand-in for the built-in client and as the truth to hold it against."""

import heapq
import random
from collections import deque
from itertools import accumulate
from math import inf
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.load import capacity


class Queue(NamedTuple):
    """Each request goes to a random one of `workers`, which has `places` and serves in order."""

    seconds: float
    workers: int = 1
    places: int = 1
    varies: bool = False
    sheds_after: float = inf  # A request that would wait longer fails.
    picks_least_busy: bool = False  # as the launcher does on a shared port

    def answers(self, arrivals, dice):
        free = [[0.0] * self.places for _ in range(self.workers)]
        owed = [deque() for _ in free]  # when each worker's unanswered requests will end
        for due in arrivals:
            worker = dice.randrange(self.workers)
            if self.picks_least_busy:
                for ends in owed:
                    while ends and ends[0] <= due:
                        ends.popleft()
                worker = min(range(self.workers), key=lambda other: (len(owed[other]), other != worker))
            places = free[worker]
            if places[0] - due > self.sheds_after:
                yield inf
                continue
            end = max(due, places[0]) + (dice.expovariate(1 / self.seconds) if self.varies else self.seconds)
            heapq.heapreplace(places, end)
            owed[worker].append(end)
            yield end - due

    def capacity(self, limit, requests=50_000):
        low, high = 0, self.workers * self.places / self.seconds
        for _ in range(8):
            rate, dice = (low + high) / 2, random.Random(1)
            arrivals = list(accumulate(dice.expovariate(rate) for _ in range(requests)))
            holds = statistics.percentile(sorted(self.answers(arrivals, dice)), 99) <= limit
            low, high = (rate, high) if holds else (low, rate)
        return (low + high) / 2

    def search(self, goal, seed):
        """Return what the search finds, and how many simulated seconds it took."""
        dice, clock = random.Random(seed), [0.0]

        def load(offer):
            arrivals = offer.arrivals(dice)
            latencies = list(self.answers(arrivals, dice))
            ends = sorted(due + latency for due, latency in zip(arrivals, latencies, strict=True) if latency < inf)
            clock[0] += ends[-1]
            served = capacity.served(offer.rate, arrivals, ends)
            return capacity.Step(offer.rate, sorted(latencies), served, "status 503" if inf in latencies else "")

        return capacity.measure(load, goal, self.workers, lambda: clock[0]), clock[0]
