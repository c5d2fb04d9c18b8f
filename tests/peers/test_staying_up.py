"""Rollouts and recovery on real uvicorn and gunicorn, and the checkers of Prometheus and systemd."""

import json
import os
import signal
import subprocess

import pytest

from cpulaunch.linux import connections
from tests.supervisor.test_reporting import fetch, metrics_port
from tests.support.load import Load, get
from tests.support.running import CPULAUNCH, ROOT, alive, require, until

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]
servers = pytest.mark.parametrize("server", ["uvicorn", "gunicorn"])


@servers
def test_a_good_a_crashing_and_a_hanging_model_lose_no_request(service, server):
    running = service("-n", 2, "--ready-timeout", 5, server=server, ports="--listen").wait_until_serving()
    with Load(running.port, clients=8) as load:
        for model, status in ("slow two", 0), ("crash", 125), ("hang", 125):
            running.model.write_text(model)
            assert (running.reload().returncode, running.versions()) == (status, {"slow two"})
    assert (load.lost, load.refused) == (0, 0)


@pytest.mark.parametrize("model", ["crash", "hang"])
def test_gunicorn_on_its_own_port_does_not_serve_just_because_it_listens(service, model):
    running = service("-n", 2, "--ready-timeout", 3, server="gunicorn", ports="--base-port").wait_until_serving()
    old = running.pids()
    running.model.write_text(model)
    assert (running.reload().returncode, running.status().returncode, running.pids()[1]) == (125, 1, old[1])
    assert json.loads(get(running.port + 1))["version"] == "one"


@servers
def test_a_stopped_a_deadlocked_and_a_leaking_worker_are_each_replaced(service, server):
    options = "--restart", "on-failure", "--health", "/health", "--health-timeout", 2, "--max-memory", "200M"
    running = service("-n", 2, *options, server=server, ports="--listen").wait_until_serving()

    def stop():
        pid = json.loads(get(running.port))["pid"]
        os.kill(pid, signal.SIGSTOP)
        return pid

    def leak():
        """On a virtual machine, one large leak can take longer than the health timeout."""
        pid = json.loads(get(running.port))["pid"]
        for _ in range(10):
            until(lambda: not alive(pid) or json.loads(get(running.port, f"/leak/20/{pid}"))["pid"] == pid)
        return pid

    for harm in stop, running.deadlock, leak:
        before, harmed = set(running.pids()), harm()
        until(lambda harmed=harmed: not alive(harmed))
        assert len(before & set(running.wait_until_serving().pids())) == 1


def test_promtool_accepts_the_metrics(service):
    running = service("-n", 2, "--metrics", "127.0.0.1:0", ports="--listen").wait_until_serving()
    page = fetch(metrics_port(running), "/metrics")[1]
    result = subprocess.run([require("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr, "cpulaunch_ready 1" in page) == (0, "", True)


def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "examples" / "cpulaunch.service").read_text()
    (tmp_path / "example.service").write_text(unit.replace("/opt/example/.venv/bin/cpulaunch", CPULAUNCH))
    command = require("systemd-analyze"), "verify", tmp_path / "example.service"
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "example.service" in result.stdout + result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize("http", ["h11", "httptools"])
def test_keep_alive_clients_of_uvicorn_that_never_retry_lose_nothing(service, http):
    running = service("-n", 2, server="uvicorn", env={"UVICORN_HTTP": http}).wait_until_serving()
    with Load(running.port, clients=8, keep_alive=True) as load:
        load.wait_for_answers(20)
        assert (running.reload().returncode, running.scale(1).returncode) == (0, 0)
    assert (load.lost, load.refused) == (0, 0)


@pytest.mark.parametrize("server", ["uvicorn", "gunicorn", "flask"])
def test_requests_that_take_longer_than_the_grace_survive_a_reload(service, server):
    running = service("--grace", 0.5, server=server, ports="--listen").wait_until_serving()
    with Load(running.port, "/sleep/3", clients=1) as load:
        until(lambda: any(inode for inode, _ in connections.established({running.port})))
        assert running.reload().returncode == 0
    assert (load.lost, load.refused) == (0, 0)
