"""How a launch says how it is: `status`, NOTIFY_SOCKET, `--metrics`, JSON lines and rotated logs."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
from datetime import datetime

import psutil
import pytest

from cpulaunch.cli import types
from cpulaunch.supervisor import control
from tests.support.load import get
from tests.support.running import PATIENCE, WORKER, assert_refused, run, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]


def metrics_port(running):
    return int(running.expect(r"/ready are on 127.0.0.1:(\d+)")[0])


def fetch(port, path, method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def figures(port):
    return {
        name: float(value) for name, value in re.findall(r"^(cpulaunch_\S+) (\S+)$", fetch(port, "/metrics")[1], re.M)
    }


def test_status_and_ready_follow_the_workers(service):
    running = service("-n", 2, "--metrics", "127.0.0.1:0", ports="--listen", version="hang")
    port = metrics_port(running)
    assert (running.status("--wait", 0.2).returncode, fetch(port, "/ready")[0]) == (1, 503)
    assert [worker["state"] for worker in running.workers()] == ["starting"] * 2
    running.model.write_text("two")
    assert running.reload().returncode == 0
    report = json.loads(running.status("--json").stdout)
    assert (report["schema"], report["serving"], report["port"], report["pid"]) == (1, True, running.port, running.pid)
    assert (running.status().stdout.count(" serving "), fetch(port, "/ready")[0]) == (2, 200)


def test_status_of_no_launch_is_1():
    assert_refused(run("status", "--pid", os.getpid()), "not a supervised launch", status=1)


def test_status_of_a_launch_that_has_ended_says_so(launch):
    running = launch("--supervise", "true")
    running.finish()
    assert_refused(running.status(), "no such process", status=1)


def test_ready_stays_200_while_one_worker_restarts_and_status_does_not(service):
    options = "--restart", "on-failure", "--restart-delay", 600, "--metrics", "127.0.0.1:0"
    running = service("-n", 3, *options).wait_until_serving()
    os.kill(running.pids()[0], signal.SIGKILL)
    running.expect("restarting it")
    assert (fetch(metrics_port(running), "/ready")[0], running.status().returncode) == (200, 1)


def test_sockets_under_a_launchs_name_or_a_made_up_one_fool_no_command(service):
    running = service(ports="--listen").wait_until_serving()
    prefix = control.launches()[running.pid].rsplit("/", 2)[0]
    with contextlib.ExitStack() as held:
        for index in range(100):
            squatter = held.enter_context(socket.socket(socket.AF_UNIX))
            squatter.bind(f"\0{prefix}/{running.pid if index % 2 else index + 1}/{index:x}")
            squatter.listen(0)
        assert (running.status().returncode, running.reload().returncode) == (0, 0)
        assert [name for name in control.launches().values() if len(name.rpartition("/")[2]) < 3] == []


def test_the_metrics_are_the_workers_own_figures(service):
    running = service("--restart", "on-failure", "--metrics", "127.0.0.1:0", ports="--listen").wait_until_serving()
    port, (first,) = metrics_port(running), running.pids()
    os.kill(first, signal.SIGKILL)
    running.expect("restarting it")
    (pid,) = running.wait_until_serving().pids()
    get(running.port, "/leak/64"), get(running.port, "/spin/0.2")
    worker = psutil.Process(running.deadlock())
    for _ in range(3):
        socket.create_connection(("127.0.0.1", running.port)).close()
    found = figures(port)
    assert (worker.pid, found['cpulaunch_worker_state{rank="0",state="serving"}']) == (pid, 1)
    assert found['cpulaunch_worker_restarts_total{rank="0"}'] == 1
    assert found['cpulaunch_worker_waiting_connections{rank="0"}'] == 3
    proportional = worker.memory_full_info().pss
    assert found['cpulaunch_worker_resident_memory_bytes{rank="0"}'] == pytest.approx(proportional, 0.05)
    assert found['cpulaunch_worker_cpu_seconds_total{rank="0"}'] == pytest.approx(sum(worker.cpu_times()[:2]), abs=0.03)


def test_slow_and_oversized_requests_for_metrics_cost_the_launch_nothing(service):
    running = service("--metrics", "127.0.0.1:0", ports="--listen").wait_until_serving()
    port, pids = metrics_port(running), running.pids()
    slow = [socket.create_connection(("127.0.0.1", port), PATIENCE) for _ in range(100)]
    slow[-1].sendall(b"GET /metr")
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as endless, pytest.raises(ConnectionError):
        for _ in range(1000):
            endless.sendall(b"x" * (1 << 16))
    assert [fetch(port, *asked)[0] for asked in (["/ready"], ["/reload"], ["/ready", "POST"])] == [200, 404, 405]
    assert psutil.Process(running.pid).num_fds() < 64
    assert running.pids() == pids
    for connection in slow:
        connection.close()


def test_a_metrics_port_that_is_taken_is_refused_before_any_worker_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run("--metrics", f"127.0.0.1:{taken.getsockname()[1]}", "echo", "ran"), "--metrics", "in use")


@pytest.mark.parametrize("abstract", [False, True])
def test_the_service_manager_hears_of_readiness_reloads_and_the_stop(service, tmp_path, abstract):
    name = f"@test-{os.getpid()}" if abstract else str(tmp_path / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(PATIENCE)
        running = service("-n", 2, ports="--listen", env={"NOTIFY_SOCKET": name})
        assert (manager.recv(99), running.status().returncode) == (b"READY=1", 0)
        assert "NOTIFY_SOCKET" not in psutil.Process(running.pids()[0]).environ()
        assert running.reload().returncode == 0
        running.signal(signal.SIGTERM)
        assert re.fullmatch(rb"RELOADING=1\nMONOTONIC_USEC=\d+", manager.recv(99))
        assert [manager.recv(99), manager.recv(99)] == [b"READY=1", b"STOPPING=1"]


def test_every_line_of_the_launcher_can_be_json():
    options = "-n", 3, "--log-format", "json", "--restart", "on-failure", "--max-restarts", 1
    code = '[ $CPULAUNCH_WORKER_RANK != 1 ] || exit 3; echo "$0"'
    result = run(*options, "sh", "-c", code, "plain text")
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo and line["message"] for line in lines)
    assert lines[0]["event"] == "shared-cpus"
    assert [line["event"] for line in lines if line["rank"] == 1] == ["started", "restarting", "started", "exited"]
    assert set(result.stdout.splitlines()) == {"plain text"}
    assert json.loads(run("--log-format", "json", "no-such-command").stderr)["level"] == "error"


def test_a_log_that_is_renamed_goes_on_in_a_new_file(launch, tmp_path):
    running = launch("--log-dir", tmp_path, *WORKER, "serve")
    running.ready(1)
    (tmp_path / "worker-0.log").rename(tmp_path / "old")
    running.signal(signal.SIGUSR1)
    until(lambda: "SIGUSR1" in "".join(path.read_text() for path in tmp_path.glob("*.log")))
    assert "SIGUSR1" not in (tmp_path / "old").read_text()


@pytest.mark.parametrize(
    ("text", "mebibytes"), [("512M", 512), ("2G", 2048), ("2Gi", 2048), ("1.5 GiB", 1536), ("64mb", 64)]
)
def test_sizes_as_docker_and_kubernetes_write_them(text, mebibytes):
    assert types.SIZE.convert(text, None, None) == mebibytes << 20
