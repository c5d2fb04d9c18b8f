"""`tune --rate`, on seeded simulations of queues and of machines."""

import json
from math import inf

import pytest

from cpulaunch.bench.load.capacity import Goal
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.report import markdown, svg, tuning
from cpulaunch.bench.results import Arm, Results
from cpulaunch.bench.tune import queueing, sizing
from cpulaunch.bench.tune.rate_search import RateSearch
from cpulaunch.bench.tune.sizing import Demand, Layout, Measured
from cpulaunch.bench.tune.trials import Trials
from cpulaunch.core.model import Request
from cpulaunch.errors import TrialError, UsageError
from tests.bench.gate.nights import MACHINE
from tests.bench.load.queues import Queue
from tests.support.machines import machine

TWO_CORES, MANY_CORES = machine((2,), smt=1), machine((32, 32))


@pytest.mark.slow
@pytest.mark.parametrize(("queue", "limit"), [(Queue(0.025), 0.15), (Queue(0.02, varies=True), 0.3)], ids=str)
def test_the_estimate_from_one_or_two_workers_is_within_one_of_the_count_that_holds(queue, limit):
    def launch(workers):
        return queue._replace(workers=workers, picks_least_busy=True)

    found = {workers: launch(workers).search(Goal(limit, 90, 300, is_for_sizing=True), 1)[0] for workers in (1, 2)}
    models = [queueing.fitted(workers, one.rate, one.throughput, 99) for workers, one in found.items()]
    for truth in 3, 6, 12:
        rate = (launch(truth - 1).capacity(limit, 6000) + launch(truth).capacity(limit, 6000)) / 2
        assert [model.workers_for(rate) for model in models] == [pytest.approx(truth, abs=1)] * 2


def test_a_limit_that_only_a_free_worker_meets_is_told_from_one_that_none_does():
    goal = Goal(0.1, 45, 300, is_for_sizing=True)
    assert Queue(0.09).search(goal, 0)[0].unloaded_latency == pytest.approx(0.09)
    assert Queue(0.05, varies=True).search(goal, 0)[0].unloaded_latency > 0.1


def held(workers, capacity, cores_each=1, **more):
    facts = {"interval": (0.95 * capacity, 1.05 * capacity), "throughput": capacity / 0.9, "trials": 2} | more
    return Measured(Layout(workers, cores_each), capacity, **facts)


@pytest.mark.parametrize(
    ("measured", "rate", "wanted"),
    [
        ([], 100, [(1, 1), (1, 2)]),
        ([held(1, 50)], 20, []),
        ([held(1, 50, trials=1)], 20, [(1, 1)]),
        ([held(1, 50)], 49, [(1, 1)]),  # The rate is within the interval.
        ([held(1, 50), held(1, 70, 2)], 200, [(4, 1), (1, 1)]),
        ([held(1, 20), held(1, 70, 2)], 200, [(3, 2), (1, 2)]),
        ([held(1, 40), held(1, 70, 2), held(5, 280)], 200, [(4, 1)]),
        ([held(1, 50), held(1, 70, 2), held(3, 160), held(4, 220)], 200, []),
        ([held(1, 50), held(1, 70, 2)], 2000, [(8, 1), (1, 1)]),
    ],
)
def test_what_is_measured_next(measured, rate, wanted):
    assert sizing.layouts_to_measure(Demand(rate), measured, {1: 8, 2: 4}, rounds=6) == wanted


def test_no_estimate_rests_on_a_launch_that_the_client_could_not_fill():
    answer = sizing.best_answer(Demand(5000), [held(1, 100), held(50, 1000, client_bound=True)])
    assert (answer.basis.layout, answer.layout.workers) == ((1, 1), pytest.approx(47, abs=3))


def test_workers_that_do_not_share_requests_gain_nothing_from_each_other():
    one = [held(1, 20, throughput=40)]
    assert sizing.best_answer(Demand(200, workers_share_requests=False), one).layout.workers == 10
    assert sizing.best_answer(Demand(200), one).layout.workers < 8


def sized(rate, host=TWO_CORES, asked=None, seconds=lambda threads: 0.02, most=inf, fit=inf, budget=1e9):
    """A request takes `seconds`, and workers hold 90% of their throughput, or `most`. The limit is 100 ms."""
    results = Results("tune", ["serve"], Measure(request="GET /", finds_capacity=True), MACHINE, complete=True)
    results.max_latency, results.rate, tried = 100, rate, []

    def trial(arm):
        tried.append(arm.name)
        workers, threads = map(int, arm.name.split(" x "))
        if workers > fit:
            error = TrialError("arm 'x': they do not fit")
            error.fits = fit
            raise error
        if (latency := 1000 * seconds(threads)) > 100:
            return Sample(1, 1, latency, over_limit=True, unloaded_latency=latency)
        capacity = min(most, 0.9 * workers / seconds(threads))
        found = {"capacity_interval": (0.97 * capacity, 1.03 * capacity), "throughput": capacity / 0.9}
        return Sample(capacity, capacity, percentile=99, peak_memory_bytes=workers * 100 << 20, **found)

    search = RateSearch(host, asked or Request(), Demand(rate))
    search.run(Trials(results, lambda choice: Arm(*choice, {}), trial, lambda: len(tried), budget), rounds=3, warmup=0)
    return results, search.conclude(results), tried


@pytest.mark.parametrize(("rate", "workers"), [(10, 1), (80, 2), (500, 12), (2000, 45)])
def test_the_fewest_cores_are_found_and_one_fewer_is_seen_to_miss(rate, workers):
    results, choice, tried = sized(rate, MANY_CORES)
    assert results.sizing[:5] == (workers, workers, 1, workers * 100 << 20, True)
    assert choice.options == ("--ninstances", str(workers), "--ncores-per-instance", "1")
    assert (workers == 1 or f"{workers - 1} x 1" in tried, len(tried) <= 18) == (True, True)


def test_workers_get_more_threads_where_one_thread_is_too_slow():
    results, _, _ = sized(100, MANY_CORES, seconds=lambda threads: 0.3 / threads**0.9)
    assert results.sizing[:3] == (40, 10, 4)


@pytest.mark.parametrize(
    ("host", "asked", "threads", "cpu"),
    [
        (machine(smt=1), Request(), 1, "3"),
        (machine(), Request(), 1, "6"),
        (machine(), Request(use_logical_cores=True), 2, "6"),
        (machine(), Request(reserve_cores=1), 1, "8"),
        (machine(), Request(ncores_per_instance=2), 2, "12"),
        (machine(), Request(threads=2), 2, "12"),
    ],
)
def test_kubernetes_gets_the_hardware_threads_of_all_cores_that_the_command_needs(host, asked, threads, cpu):
    results, _, _ = sized(120, host, asked)
    assert (results.sizing.threads, results.sizing.resources) == (threads, {"cpu": cpu, "memory": "564Mi"})
    assert f'  limits: {{cpu: "{cpu}", memory: 564Mi}}' in markdown.render(results)


@pytest.mark.parametrize("rate", [10, 60, 120, 400])
def test_the_memory_for_kubernetes_has_room_for_the_extra_worker_of_a_reload(rate):
    found = sized(rate, MANY_CORES)[0].sizing
    limit = int(found.resources["memory"].removesuffix("Mi")) * 2**20
    assert limit > 1.25 * found.memory_bytes / found.workers * (found.workers + 1)


@pytest.mark.parametrize("limits", [{}, {"host": MANY_CORES, "fit": 2}, {"host": machine(quota=2.0)}])
def test_a_machine_that_is_too_small_gives_an_estimate_with_a_range_and_its_assumptions(limits):
    results, _, _ = sized(410, **limits)
    found = json.loads(json.dumps(results.document()))["sizing"]
    assert (found["cores"], found["measured"], found["basis"]) == (9, False, "2 x 1")
    assert (found["cores_range"], found["memory_bytes"]) == ([9, 10], 900 << 20)
    first, second = tuning.answer(results)
    assert ("(an estimate; 9 to 10 cores)" in first, "it assumes" in second) == (True, True)
    assert "about 9 cores" in svg.render(results)


@pytest.mark.parametrize(
    ("rate", "server", "reason"),
    [
        (
            10,
            {"seconds": lambda threads: 0.3},
            "no number of cores meets a limit of 100 ms: the lowest latency was 300",
        ),
        (10, {"seconds": lambda threads: 0.3 / threads}, "150.0 ms, from 1 x 2 with no other load; raise --max"),
        (400, {"most": 45}, "more cores do not help"),
        (1e6, {}, "no launch of up to 4,096 workers"),
    ],
)
def test_where_there_is_no_answer_the_first_line_says_why(rate, server, reason):
    results, choice, _ = sized(rate, **server)
    assert (choice, results.document()["sizing"]) == (None, None)
    assert reason in tuning.answer(results)[0]


def test_a_short_budget_still_gives_an_estimate_and_says_what_it_left_out():
    results, _, tried = sized(500, MANY_CORES, budget=2)
    assert (len(tried), results.sizing.measured, [note.code for note in results.notes]) == (2, False, ["budget"])


def test_a_given_number_of_workers_is_refused():
    with pytest.raises(UsageError, match="leave out --ninstances"):
        sized(10, asked=Request(2))


def test_the_table_does_not_show_the_wall_time_again_as_a_latency():
    results = Results("tune", ["work"], Measure(), MACHINE, explored={"1 x 1": [Sample(2, 0.5, wall_seconds=2)]})
    assert tuning.layout_table(results)[1].count("2") == 1
