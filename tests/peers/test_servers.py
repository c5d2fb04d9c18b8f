"""Unmodified uvicorn and gunicorn."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.support.load import Load, get
from tests.support.running import ROOT, UNPRIVILEGED, free_ports, thread_masks

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]

SERVERS = {
    "uvicorn": ("uvicorn", "--no-access-log", "--lifespan", "off", "tests.support.apps:asgi"),
    "gunicorn": ("gunicorn", "tests.support.apps:wsgi"),
}


@pytest.fixture(params=SERVERS)
def server(request, launch):
    port = free_ports()
    options = "-n", 2, "--listen", f"127.0.0.1:{port}", "--restart", "on-failure"
    running = launch(*options, "--", *SERVERS[request.param], cwd=ROOT, before=UNPRIVILEGED)
    get(port)
    return running, port


def test_workers_share_one_port_and_lose_no_request_to_scale_or_term(server, two_cpus):
    running, port = server
    with Load(port) as load:
        load.wait_for_workers(2)
        assert sorted(thread_masks(pid).pop() for pid in list(load.served)) == [(cpu,) for cpu in two_cpus]
        for count, answered in (1, 3), (2, 5):
            assert running.scale(count).returncode == 0
            load.wait_for_workers(answered)
        assert load.refused == 0
        running.signal(signal.SIGTERM)
        assert running.finish() in (0, 143)  # uvicorn raises the signal again when it has finished
    assert load.lost == 0
    assert "does not serve" not in running.text


def test_a_crash_loses_only_what_that_worker_had_accepted(server):
    running, port = server
    with Load(port, clients=4) as load:
        load.wait_for_workers(2)
        answering = psutil.Process(next(iter(load.served)))
        (answering if answering.ppid() == running.pid else answering.parent()).kill()
        load.wait_for_workers(3)
    assert load.refused == 0
    assert load.lost <= 4


def test_the_gunicorn_hook_keeps_workers_disjoint_after_a_kill_and_a_reload(launch, two_cpus):
    port = free_ports()
    options = "-c", "python:cpulaunch.gunicorn", "-w", 2, "-b", f"127.0.0.1:{port}"
    running = launch("-m", "gunicorn", *options, "tests.support.apps:wsgi", program=sys.executable, cwd=ROOT)

    def workers(started):
        running.expect("cpulaunch: worker", started)
        newest = [
            int(pid) for pid in running.expect(r"\[(\d+)\] \[INFO\] cpulaunch: worker") if psutil.pid_exists(int(pid))
        ]
        return {thread_masks(pid).pop(): pid for pid in newest[-2:]}

    first = workers(2)
    assert sorted(first) == [(cpu,) for cpu in two_cpus]
    assert json.loads(get(port))["threads"] == "1"
    os.kill(first[(two_cpus[0],)], signal.SIGKILL)
    second = workers(3)
    assert [second[mask] == pid for mask, pid in sorted(first.items())] == [False, True]
    running.signal(signal.SIGHUP)
    assert workers(5).keys() == first.keys()
