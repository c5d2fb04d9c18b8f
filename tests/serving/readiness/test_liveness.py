"""Workers that stop, hang, fall ill or leak."""

import json
import os
import signal
import socket

import pytest

from tests.support.load import Load, answering_pids, get
from tests.support.running import PATIENCE, alive, assert_refused, run, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

HEALTH = "--health", "/health", "--health-timeout", 2


def test_a_worker_that_stops_accepting_is_passed_over_and_reported_until_it_accepts_again(service):
    running = service("-n", 2)
    running.expect("all 2 workers serve")
    stuck, other = running.pids()
    os.kill(stuck, signal.SIGSTOP)
    for _ in range(40):
        socket.create_connection(("127.0.0.1", running.port), PATIENCE).close()
    running.expect("worker 0 has stopped accepting")
    result = run("ps", "--check", "--json", running.pid)
    assert result.returncode == 1
    assert "not-accepting" in [finding["code"] for finding in json.loads(result.stdout)["findings"]]
    assert {json.loads(get(running.port))["pid"] for _ in range(30)} == {other}
    os.kill(stuck, signal.SIGCONT)
    assert answering_pids(running.port, 2) == {stuck, other}


@pytest.mark.parametrize("ports", [None, "--listen", "--base-port"])
def test_health_finds_the_one_worker_that_hangs_and_the_restart_policy_applies(service, ports):
    running = service("-n", 2, *HEALTH, "--restart", "on-failure", ports=ports).wait_until_serving()
    pids, hung = running.pids(), running.deadlock()
    running.expect("was killed as hung")
    after = running.wait_until_serving().workers()
    assert [worker["pid"] == pid for worker, pid in zip(after, pids, strict=True)] == [pid != hung for pid in pids]
    assert sum(worker["restarts"] for worker in after) == 1


def test_a_worker_that_computes_for_ever_is_hung_too_and_without_restart_ends_the_launch(service):
    running = service(*HEALTH, ports="--listen").wait_until_serving()
    with pytest.raises(ConnectionError):
        get(running.port, "/spin/600")
    assert (running.finish(), "that waited for it" in running.text) == (137, False)


def test_a_worker_is_ready_only_at_its_first_2xx_and_is_not_killed_before(service):
    running = service(*HEALTH, "--ready-timeout", 3, ports="--listen", version="unready")
    running.expect("not ready after 3 s: GET /health gave ")
    assert [(worker["state"], worker["restarts"]) for worker in running.workers()] == [("starting", 0)]


def test_a_successor_that_accepts_but_is_not_healthy_gets_no_request(service):
    running = service("-n", 2, *HEALTH, "--ready-timeout", 3, ports="--listen").wait_until_serving()
    old = running.pids()
    running.model.write_text("unready")
    with Load(running.port) as load:
        result = running.reload()
    assert (result.returncode, "status 503" in result.stderr, set(load.served)) == (125, True, set(old))


def test_a_worker_that_fails_its_check_gets_no_connections_until_it_passes_again(service, tmp_path):
    running = service("-n", 2, "--health", "/health", "--health-timeout", 12).wait_until_serving()
    sick, well = running.pids()
    (tmp_path / str(sick)).touch()
    until(lambda: running.workers()[0]["state"] == "unresponsive")
    assert {json.loads(get(running.port))["pid"] for _ in range(20)} == {well}
    (tmp_path / str(sick)).unlink()
    assert answering_pids(running.port, 2) == {sick, well}


@pytest.mark.parametrize("ports", ["--listen", "--base-port"])
def test_a_worker_with_a_queue_longer_than_the_timeout_is_busy_and_not_hung(service, ports):
    running = service(*HEALTH, ports=ports).wait_until_serving()
    with Load(running.port, "/sleep/0.25", clients=12) as load:
        load.wait_for_answers(16)
    assert (load.lost, len(load.served), "stopped accepting" in running.status().stdout) == (0, 1, False)


def test_workers_that_leak_are_replaced_one_at_a_time_and_lose_no_request(service):
    running = service("-n", 2, "--max-memory", "100M", ports="--listen").wait_until_serving()
    old = set(running.pids())
    with Load(running.port) as load:
        for pid in old:
            until(lambda pid=pid: json.loads(get(running.port, f"/leak/90/{pid}"))["pid"] == pid)
        until(lambda: not any(map(alive, old)))
    assert (load.lost, load.refused) == (0, 0)
    assert len(running.wait_until_serving().pids()) == 2


def test_a_fresh_worker_that_is_over_the_limit_already_causes_no_loop(service):
    running = service("--max-memory", "1M", ports="--listen")
    running.expect("starts with .* more than --max-memory")
    (pid,) = running.pids()
    get(running.port, "/sleep/2.5")
    assert running.pids() == [pid]
    get(running.port, "/leak/64")
    until(lambda: not alive(pid))


@pytest.mark.parametrize(
    ("option", "value"),
    [("--max-memory", "512"), ("--max-memory", "lots"), ("--health", "health"), ("--health", "/a b\r\nX: y")],
)
def test_a_bad_size_or_path_is_refused(option, value):
    assert_refused(run(option, value, "true"), option, "write it like")
