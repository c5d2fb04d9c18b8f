"""The search for a capacity, on seeded simulations of queues."""

from statistics import geometric_mean

import pytest

from cpulaunch.bench.load.capacity import Goal
from cpulaunch.errors import TrialError
from tests.bench.load.queues import Queue


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queue", "limit"),
    [
        (Queue(0.015, workers=2), 0.2),
        (Queue(0.01), 0.05),
        (Queue(0.01, workers=2, varies=True), 0.1),
        (Queue(0.04, places=8), 0.06),
        (Queue(0.01), 5),
        (Queue(0.5, places=64), 1),
    ],
    ids=str,
)
def test_a_dozen_trials_come_within_a_tenth_of_a_long_simulation(queue, limit):
    outcomes = [queue.search(Goal(limit, 45, 300), seed)[0] for seed in range(12)]
    assert geometric_mean(one.rate for one in outcomes) == pytest.approx(queue.capacity(limit), rel=0.1)
    assert {(one.percentile, one.latency) for one in outcomes} == {(99, None)}
    assert all(one.interval[0] <= one.rate <= one.interval[1] and one.requests >= 459 for one in outcomes)


def test_no_rate_at_which_requests_fail_counts():
    queue = Queue(0.01, sheds_after=0.06)
    assert max(queue.search(Goal(0.2, 45, 300), seed)[0].rate for seed in range(6)) < queue.capacity(0.2)


def test_a_server_that_always_fails_some_has_no_capacity():
    with pytest.raises(TrialError, match="status 503"):
        Queue(0.01, sheds_after=0).search(Goal(0.2, 45, 300), 0)


@pytest.mark.parametrize("queue", [Queue(0.3), Queue(0.1, places=50, varies=True)], ids=["always", "often"])
def test_nor_has_one_that_is_slow_under_any_load(queue):
    assert queue.search(Goal(0.2, 45, 300), 0)[0].latency > 0.2


def test_one_step_that_misses_is_no_capacity_of_0():
    with pytest.raises(TrialError, match="no time"):
        Queue(0.1, places=50, varies=True).search(Goal(0.2, 1, 1, percentile=99), 0)


def test_with_too_little_time_for_459_requests_a_lower_percentile_is_named():
    outcome, seconds = Queue(0.2).search(Goal(2, 25, 75), 0)
    assert (75 < outcome.percentile < 99, seconds <= 80) == (True, True)


def test_without_a_limit_it_finds_the_throughput_and_the_latency_at_half():
    outcome, _ = Queue(0.01, places=2).search(Goal(None, 45, 300), 0)
    assert (outcome.rate, 0.01 < outcome.latency < 0.04) == (pytest.approx(200, rel=0.05), True)
