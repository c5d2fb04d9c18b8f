"""`reload` and `scale` on real processes: a worker that serves is never given up for one that does not."""

import json
import signal
import sys

import psutil
import pytest

from tests.support.load import Load, get
from tests.support.running import ROOT, WORKER, alive, assert_refused, free_ports, thread_masks, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]


def test_a_reload_replaces_every_worker_and_loses_and_delays_no_request(service):
    running = service("-n", 2, env={"LOAD_SECONDS": "0.3"})
    running.expect("all 2 workers serve")
    old = running.pids()
    running.model.write_text("slow two")
    with Load(running.port) as load:
        assert running.reload().returncode == 0
    assert (load.lost, load.refused) == (0, 0)
    assert (running.versions(), any(map(alive, old))) == ({"slow two"}, False)


def test_no_request_goes_to_a_successor_that_is_still_loading(service, launch):
    running = service("-n", 1, ports="--listen").wait_until_serving()
    running.model.write_text("hang")
    launch("reload", "--pid", running.pid)
    running.expect("worker 0: CPUs", 2)
    assert (running.versions(), running.status().returncode) == ({"one"}, 0)


@pytest.mark.parametrize("ports", [None, "--listen"])
@pytest.mark.parametrize("change", [["reload"], ["scale", 1], ["scale", 3]], ids=["reload", "down", "up"])
@pytest.mark.parametrize(("model", "evidence"), [("crash", "exited with status 1"), ("hang", "--ready-timeout")])
def test_a_bad_model_leaves_the_old_workers_serving_on_their_cpus(service, launch, ports, change, model, evidence):
    running = service("-n", 2, "--restart", "on-failure", "--ready-timeout", 1 if model == "hang" else 30, ports=ports)
    running.expect("all 2 workers serve")
    before = running.workers()
    masks = [thread_masks(worker["pid"]) for worker in before]
    running.model.write_text(model)
    with Load(running.port) as load:
        command = launch(*change, "--pid", running.pid)
        assert (command.finish(), evidence in command.text) == (125, True)
    assert (load.lost, load.refused, running.versions()) == (0, 0, {"one"})
    assert [(worker["pid"], worker["cpus"]) for worker in running.workers()] == [(w["pid"], w["cpus"]) for w in before]
    assert [thread_masks(worker["pid"]) for worker in before] == masks
    assert sum("CPULAUNCH_WORKER_RANK" in child.environ() for child in psutil.Process(running.pid).children()) == 2
    if model == "crash":
        running.model.write_text("two")
        assert (running.reload().returncode, running.versions()) == (0, {"two"})


def test_a_worker_regains_its_cpus_and_the_command_shows_the_last_words(service, two_cpus):
    running = service("--prefix", ports="--listen").wait_until_serving()
    running.model.write_text("crash")
    result = running.scale(2)
    assert (result.returncode, "| the weights are corrupt" in result.stderr) == (125, True)
    assert [thread_masks(pid) for pid in running.pids()] == [{tuple(two_cpus)}]


@pytest.mark.parametrize(("ports", "options"), [("--base-port", []), ("--listen", ["--replace", "stop-first"])])
def test_stop_first_loses_one_worker_at_most_and_a_good_reload_brings_it_back(service, ports, options):
    running = service("-n", 3, *options, ports=ports).wait_until_serving()
    old = running.pids()
    running.model.write_text("crash")
    assert running.reload().returncode == 125
    assert (running.pids(), running.status().returncode) == ([None, *old[1:]], 1)
    running.model.write_text("two")
    assert (running.reload().returncode, running.status().returncode) == (0, 0)
    assert running.versions() == {"two"}


def test_a_successor_that_finds_its_port_taken_stops_the_change_with_the_remedy(service):
    running = service("-n", 2, "--replace", "overlap", ports="--base-port").wait_until_serving()
    old, result = running.pids(), running.reload()
    assert (result.returncode, "--replace stop-first" in result.stderr, running.pids()) == (125, True, old)


def test_a_successor_must_open_every_port_that_its_predecessor_has(launch, tmp_path):
    port = free_ports(2)
    code = f"""
from tests.support.http_server import *
import threading
threading.Thread(target=serve, args=[bound({port + 1})]).start()
load({str(tmp_path)!r})
serve(bound({port}))"""
    (tmp_path / "0").touch()
    running = launch("--supervise", "--ready-timeout", 1, sys.executable, "-c", code, cwd=ROOT)
    old = json.loads(get(port))["pid"]
    (tmp_path / "0").unlink()
    assert (running.status("--wait", 10).returncode, running.reload().returncode) == (0, 125)
    assert json.loads(get(port))["pid"] == old


def test_a_worker_that_cannot_be_forked_stops_the_change_and_not_the_launch(launch, tmp_path):
    code = f"""
import os
from cpulaunch.__main__ import main
real = os.fork
def fork():
    if os.path.exists({str(tmp_path / "full")!r}):
        raise BlockingIOError(11, os.strerror(11))
    return real()
os.fork = fork
main()"""
    running = launch("-c", code, "--ready-after", 0, *WORKER, "serve", program=sys.executable)
    (worker,) = running.ready(1)
    (tmp_path / "full").touch()
    assert_refused(running.scale(2), "could not start", status=125)
    assert alive(worker["pid"])


def test_changes_that_come_together_are_made_one_after_another(service, launch):
    running = service("-n", 2, ports="--listen").wait_until_serving()
    commands = [launch(*words, "--pid", running.pid) for words in (["reload"], ["scale", 3], ["scale", 3])]
    assert [command.finish() for command in commands] == [0, 0, 0]
    assert [worker["state"] for worker in running.workers()] == ["serving"] * 3


def test_a_stop_during_a_change_is_the_changes_answer(service, launch):
    running = service("-n", 1, ports="--listen").wait_until_serving()
    running.model.write_text("hang")
    command = launch("reload", "--pid", running.pid)
    running.expect("worker 0: CPUs", 2)
    running.signal(signal.SIGTERM)
    assert (command.finish(), "the launch stopped" in command.text) == (125, True)


def test_a_command_on_a_suspended_launch_gives_up_and_is_not_applied_later(service, launch):
    running = service("-n", 2, "--health", "/health", "--health-timeout", 1, ports="--listen").wait_until_serving()
    old = running.pids()
    running.signal(signal.SIGTSTP)
    until(lambda: psutil.Process(running.pid).status() == psutil.STATUS_STOPPED)
    commands = [launch(*words, "--pid", running.pid) for words in (["reload"], ["scale", 1], ["status"])]
    assert [command.finish() for command in commands] == [125, 125, 1]
    assert all("suspended" in command.text for command in commands)
    running.signal(signal.SIGCONT)
    report = json.loads(running.wait_until_serving().status("--json").stdout)
    assert (report["changing"], running.pids()) == (False, old)
