"""Who loads when, and how many fit. tests/guest/inside_memory.py has real limits."""

import json
import re
import sys
from signal import SIGKILL, SIGTERM

import pytest

from cpulaunch.core.model import Request
from cpulaunch.planning import auto_count, fitting
from cpulaunch.planning.allocator import allocate
from cpulaunch.supervisor.memory import admission
from cpulaunch.supervisor.memory.admission import Loader
from cpulaunch.supervisor.rules.events import Exit, Exited, Send, Spawn, StartOver
from tests.supervisor.rules.history import History
from tests.support.load import get
from tests.support.machines import machine
from tests.support.running import ROOT, WORKER, assert_refused, free_ports, reports, run

HEAVY = sys.executable, ROOT / "tests" / "support" / "heavy.py"


def at(size, still_for=0.0):
    return Loader(size, size, still_for)


ADMISSIONS = {
    "room to spare": ([at(50), at(60)], 200, 0, {0, 1}),
    "they hold more than is left": ([at(50), at(60), at(40)], 140, 0, {1}),
    "as many as have room for the peak": ([at(50), at(50), at(50)], 110, 100, {0, 1}),
    "one goes on even without": ([at(50), at(50)], 10, 100, {0}),
    "one has outgrown the known peak": ([at(150), at(50)], 100, 100, {0}),
    "one at rest may wait for the others": ([at(100, 2), at(50), at(50)], 110, 0, {0, 1, 2}),
    "one at rest on its peak may yet shrink": ([at(200, 2), at(50)], 80, 0, {0}),
    "but is not waited for for ever": ([at(200, 10), at(50)], 80, 0, {0, 1}),
    "and longer by one that has run out before": ([at(200, 10), Loader(is_postponed=True)], 80, 0, {0}),
    "but not for ever": ([at(200, 60), Loader(is_postponed=True)], 80, 0, {0, 1}),
    "which does not start beside the first": ([at(10), Loader(is_postponed=True)], 900, 0, {0}),
}


@pytest.mark.parametrize(("loaders", "free", "peak", "admitted"), ADMISSIONS.values(), ids=ADMISSIONS)
def test_who_goes_on_loading(loaders, free, peak, admitted):
    assert admission.admitted(dict(enumerate(loaders)), free, peak) == admitted


@pytest.mark.parametrize(
    ("size", "free", "peak", "is_out"),
    [(95, 20, 0, False), (95, 9, 0, True), (95, 9, 100, False), (50, 39, 100, True), (50, 40, 100, False)],
)
def test_near_the_limit_only_a_known_peak_may_be_reached(size, free, peak, is_out):
    assert admission.is_running_out([at(size)], free, 10, peak) is is_out


@pytest.mark.parametrize(("room", "count"), [(199, 0), (200, 1), (299, 1), (300, 2), (1000, 9)])
def test_only_the_last_worker_needs_room_for_its_peak(room, count):
    assert fitting.how_many(room, fitting.Size(settled=100, peak=200)) == count


@pytest.mark.parametrize(
    ("quota", "asked", "threads"),
    [
        (None, {}, [1] * 8),
        (None, {"use_logical_cores": True}, [2] * 8),
        (None, {"ncores_per_instance": 2}, [2] * 4),
        (None, {"threads": 4}, [4, 4]),
        (None, {"reserve_cores": 1}, [1] * 7),
        (3.5, {}, [1] * 3),
        (0.5, {}, [1]),
        (5, {"ncores_per_instance": 2}, [2, 2]),
    ],
)
def test_auto_has_a_worker_a_core_within_the_quota(quota, asked, threads):
    host = machine(quota=quota)
    plan = allocate(host, auto_count.with_most_workers(host, Request(**asked)))
    assert [worker.threads for worker in plan.workers] == threads


def test_a_lower_count_starts_every_worker_again_and_is_no_failure():
    history = History(3, start=False)
    history.tick()
    history.serve(0)
    over = StartOver(frozenset({0, 1, 2}), wanted=frozenset({0, 1}), killed=frozenset({1, 2}))
    assert history.feed(over) == [Send(0, SIGTERM), Send(1, SIGKILL), Send(2, SIGKILL)]
    for key, status in (0, 143), (1, 137), (2, 137):
        history.exit(key, status)
    assert (history.tick(), history.said, history.outcome) == ([Spawn(0), Spawn(1)], [], None)


def test_a_new_worker_that_runs_out_of_memory_is_not_restarted():
    history = History(2, restart="always")
    history.change(2, stale={0, 1})
    history.exit(0, 143)
    history.tick()
    history.feed(Exited((Exit(0, 137, "ran out", is_for_memory=True),)))
    assert (history.tick(60), history.serving_ranks, history.answers) == ([], [1], ["new worker 0 ran out"])


def test_auto_says_its_count_once_and_every_worker_sees_it(two_cpus):
    result = run("-n", "auto", "sh", "-c", "echo $CPULAUNCH_WORKER_COUNT $OMP_NUM_THREADS")
    assert result.stdout == "2 1\n" * 2
    assert re.findall("--ninstances.*", result.stderr) == ["--ninstances auto: 2 workers, bounded by the cores"]
    assert len(reports("--quota", 1, env={"CPULAUNCH_NINSTANCES": "Auto"})) == 1


@pytest.mark.parametrize("options", [("--rank", 0), ("--start", "together")])
def test_what_auto_refuses(options):
    assert_refused(run("-n", "auto", *options, *WORKER, "report"), "auto", options[0])


def test_in_turn_starts_a_worker_once_the_last_one_serves(launch, tmp_path):
    (tmp_path / "model").write_text("20 20")
    running = launch("-n", 3, "--start", "in-turn", *HEAVY, tmp_path / "model", free_ports())
    running.expect("all 3 workers serve")
    events = [json.loads(line) for line in running.text.splitlines() if line.startswith("{")]
    assert [(one["rank"], one["event"]) for one in events] == [(n, e) for n in range(3) for e in ("began", "ready")]


def test_shared_pages_count_once_in_the_metric_and_in_max_memory(launch, tmp_path):
    (tmp_path / "weights.py").write_text("weights = b'x' * (100 << 20)")
    (tmp_path / "model").write_text("1 1")
    port = free_ports(2)
    options = "-n", 3, "--preload-module", "weights", "--max-memory", "80M", "--metrics", f"127.0.0.1:{port + 1}"
    running = launch(*options, *HEAVY, tmp_path / "model", port, env={"PYTHONPATH": str(tmp_path)})
    running.expect("all 3 workers serve")
    sizes = re.findall(r"^cpulaunch_worker_resident\S+ (\d+)", get(port + 1, "/metrics").decode(), re.MULTILINE)
    assert [25 < int(size) >> 20 < 60 for size in sizes] == [True] * 3
    grown = json.loads(get(port, "/grow/60"))
    assert running.expect(r"worker (\d) has grown") == [str(grown["rank"])]
