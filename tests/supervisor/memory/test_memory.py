"""Who loads when, and how many fit. tests/guest/inside_memory.py has real limits."""

import json
import os
import re
import sys
import tempfile
from signal import SIGKILL, SIGTERM

import pytest

from cpulaunch.core.model import Memory, Request
from cpulaunch.host.memory import named_bytes
from cpulaunch.planning import auto_count, fitting
from cpulaunch.planning.allocator import allocate
from cpulaunch.supervisor.memory import admission
from cpulaunch.supervisor.rules.events import Exit, Exited, Send, Spawn, StartOver
from tests.supervisor.rules.history import History
from tests.support.load import get
from tests.support.machines import machine
from tests.support.running import ROOT, WORKER, assert_refused, free_ports, reports, run

HEAVY = sys.executable, ROOT / "tests" / "support" / "heavy.py"


ADMISSIONS = {
    "room to spare": ([50, 60], 200, 0, {0, 1}),
    "they hold more than is left": ([84, 84, 84, 84], 150, 0, {0, 1, 2, 3}),
    "the limit is near": ([50, 60, 40], 60, 0, {1}),
    "as many as have room for the peak": ([50, 50, 50], 110, 100, {0, 1}),
    "all have room for it, near the limit too": ([95, 95, 95], 15, 100, {0, 1, 2}),
    "one goes on even without": ([50, 50], 10, 100, {0}),
    "one has outgrown the known peak": ([150, 50], 60, 100, {0}),
}


@pytest.mark.parametrize(("sizes", "free", "peak", "admitted"), ADMISSIONS.values(), ids=ADMISSIONS)
def test_who_goes_on_loading(sizes, free, peak, admitted):
    assert admission.admitted(dict(enumerate(sizes)), free, peak) == admitted


@pytest.mark.parametrize(
    ("sizes", "peak", "missing"), [([95], 0, 0), ([95, 94], 0, 0), ([95, 50], 0, 40), ([95], 100, 0), ([50], 100, 45)]
)
def test_room_is_missing_only_for_a_size_that_has_been_seen(sizes, peak, missing):
    assert admission.shortfall(dict(enumerate(sizes)), 5, peak) == missing


@pytest.mark.parametrize(("room", "count"), [(199, 0), (200, 1), (299, 1), (300, 2), (1000, 9)])
def test_only_the_last_worker_needs_room_for_its_peak(room, count):
    assert fitting.how_many(room, fitting.Size(settled=100, peak=200)) == count


def test_only_files_with_a_name_are_left_behind(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "weights").write_bytes(os.urandom(1 << 20))
    (tmp_path / "link").symlink_to(tmp_path)
    with tempfile.TemporaryFile(dir=tmp_path) as unlinked:
        unlinked.write(os.urandom(2 << 20))
        assert (named_bytes(str(tmp_path)) >> 20, named_bytes(str(tmp_path / "none"))) == (1, 0)


@pytest.mark.parametrize(("left", "peak", "may"), [(0, 380, True), (240, 125, True), (280, 205, False)])
def test_a_new_start_needs_room_beside_the_files_of_the_last(left, peak, may):
    assert fitting.may_start_again(385 << 20, left << 20, peak << 20, Memory(400 << 20, 0, 0, "")) == may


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
    over = StartOver(wanted=frozenset({0, 1}), killed=frozenset({1, 2}))
    assert history.feed(over) == [Send(0, SIGTERM), Send(1, SIGKILL), Send(2, SIGKILL)]
    for key, status in (0, 143), (1, 137), (2, 137):
        history.exit(key, status)
    assert (history.tick(), history.said, history.outcome) == ([Spawn(0), Spawn(1)], [], None)


def test_a_higher_count_starts_the_added_ranks_too():
    history = History(1, start=False)
    history.tick()
    history.feed(StartOver(wanted=frozenset({0, 1}), killed=frozenset({0})))
    history.exit(0, 137)
    assert history.tick() == [Spawn(0), Spawn(1)]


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


DOWNLOADER = """
import http.server, os, sys, time
if not os.path.exists("model"):
    with open("model", "w", buffering=1) as model:
        print("first", file=model)
        time.sleep(15)
        print("second", file=model)
print("read", *open("model").read().split(), flush=True)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler).serve_forever()
"""


@pytest.mark.slow
def test_in_turn_waits_for_a_long_download(launch, tmp_path):
    running = launch("-n", 2, "--start", "in-turn", sys.executable, "-c", DOWNLOADER, free_ports(), cwd=tmp_path)
    assert running.expect("^read (.*)\n", 2) == ["first second"] * 2


def test_in_turn_runs_workers_with_no_port_one_after_another_and_names_the_flags():
    result = run("-n", 2, "--start", "in-turn", "sh", "-c", "echo began; sleep 0.2; echo done")
    assert result.stdout.split() == ["began", "done"] * 2
    assert "add --notify or --ready-after" in result.stderr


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
