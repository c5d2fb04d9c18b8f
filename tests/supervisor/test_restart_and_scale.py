import json
import os
import signal
import socket

import psutil
import pytest

from cpulaunch.supervisor import control
from tests.support.load import Load, get
from tests.support.running import SERVE, UNPRIVILEGED, WORKER, alive, assert_refused, free_ports, run, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus", "either_start")]


def placed(workers):
    return [(worker["cpus"], worker["threads"]) for worker in workers]


def test_a_restarted_worker_keeps_its_rank_and_cores_and_loses_its_leftovers(launch):
    running = launch("-n", 2, "--restart", "on-failure", "--grace", 0.2, *WORKER, "child@1", "serve")
    before = running.ready(2)
    os.kill(before[1]["pid"], signal.SIGKILL)
    after = running.ready(3)
    assert placed(after) == placed(before)
    assert [old["pid"] == new["pid"] for old, new in zip(before, after, strict=True)] == [True, False]
    until(lambda: not alive(running.events("helper", 1)[0]["pid"]))


@pytest.mark.parametrize(("policy", "status", "runs"), [("on-failure", 7, 3), ("on-failure", 0, 1), ("always", 0, 3)])
def test_restart_policies_and_the_end_of_a_crash_loop(policy, status, runs):
    result = run("--restart", policy, "--max-restarts", 2, "--restart-delay", 0, "sh", "-c", f"echo run; exit {status}")
    assert (result.returncode, result.stdout) == (status, "run\n" * runs)


def test_restarts_leak_no_descriptor(launch):
    options = "--restart", "always", "--restart-delay", 0, "--prefix", "--listen", "127.0.0.1:0"
    running = launch(*options, "sh", "-c", "echo run")
    running.expect("run$", 200)
    assert psutil.Process(running.pid).num_fds() < 20


def test_scaling_up_and_down(launch, two_cpus):
    running = launch("--ready-after", 0.3, *WORKER, "serve")
    assert placed(running.ready(1)) == [(two_cpus, 2)]
    assert running.scale(2).returncode == 0
    pair = running.ready(3)
    assert placed(pair) == [([cpu], 1) for cpu in two_cpus]
    assert running.scale(1).returncode == 0
    assert placed(running.ready(4)[:1]) == [(two_cpus, 2)]
    assert not any(alive(worker["pid"]) for worker in pair)
    running.signal(signal.SIGTERM)
    assert running.finish() == 0


def test_with_a_fixed_size_nobody_moves_and_a_misfit_changes_nothing(launch, two_cpus):
    running = launch("-n", 1, "--ncores-per-instance", 1, "--ready-after", 0, *WORKER, "serve")
    (first,) = running.ready(1)
    assert running.scale(2).returncode == 0
    workers = running.ready(2)
    assert (workers[0], workers[1]["cpus"]) == (first, two_cpus[1:])
    assert_refused(running.scale(3), "--ninstances 2 fits")
    assert all(alive(worker["pid"]) for worker in workers)


def test_scale_needs_a_launch():
    assert_refused(run("scale", 2, "--pid", os.getpid()), "not a supervised launch")


def test_nonsense_on_the_control_socket_harms_nothing(launch):
    running = launch("--ready-after", 0, *WORKER, "serve")
    name = until(lambda: control.launches().get(running.pid))
    for request in b"\xff", b"[]", b'{"scale": "two"}', b'{"scale": -1}':
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{name}")
            connection.sendall(request)
            assert "error" in json.loads(connection.recv(4096))
    assert alive(running.ready(1)[0]["pid"])


def test_the_headline_command_serves_from_every_worker(launch, two_cpus):
    port = free_ports()
    running = launch("--ninstances", 4, "--", "python", SERVE, env={"PORT": str(port)})
    running.expect("all 4 workers serve")
    by_pid = {answer["pid"]: answer for answer in (json.loads(get(port, "/embed?text=hello")) for _ in range(60))}
    answers = list(by_pid.values())
    assert sorted(answer["cpus"] for answer in answers) == [[cpu] for cpu in two_cpus for _ in range(2)]
    assert {psutil.Process(pid).environ()["OMP_NUM_THREADS"] for pid in by_pid} == {"1"}
    assert all(answer["embedding"] == answers[0]["embedding"] for answer in answers)
    assert json.loads(get(port, "/embed?text=other"))["embedding"] != answers[0]["embedding"]
    running.signal(signal.SIGTERM)
    assert running.finish() == 0


def test_http_server_takes_its_port_from_the_placeholder(launch, tmp_path):
    (tmp_path / "page").write_text("content")
    port = free_ports(2)
    launch("-n", 2, "--base-port", port, "-m", "http.server", "--bind", "127.0.0.1", "{port}", cwd=tmp_path)
    assert [get(port + rank, "/page") for rank in (0, 1)] == [b"content"] * 2


def test_a_port_in_use_is_refused_even_with_reuseport():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert_refused(run("--listen", f"127.0.0.1:{taken.getsockname()[1]}", "true"), "in use")


@pytest.fixture
def one_port(launch):
    def start(*options):
        own_port = "--expand", "--env", "PORT={port}"
        running = launch("-n", 2, "--listen", "127.0.0.1:0", *own_port, *options, "python", SERVE, before=UNPRIVILEGED)
        return running, int(running.expect(r"all 2 workers serve on 127.0.0.1:(\d+)")[0])

    return start


def test_scaling_and_term_lose_no_request(one_port):
    running, port = one_port()
    with Load(port, "/embed") as load:
        load.wait_for_workers(2)
        for count, answered in (1, 3), (2, 5):
            assert running.scale(count).returncode == 0
            load.wait_for_workers(answered)
        assert load.refused == 0
        running.signal(signal.SIGTERM)
        assert running.finish() == 0
    assert load.lost == 0


@pytest.mark.parametrize("options", [[], ["--restart", "always", "--restart-delay", 600]], ids=["gone", "in backoff"])
def test_a_dead_workers_socket_takes_no_connections(one_port, options):
    running, port = one_port(*options)
    dead = json.loads(get(port))["pid"]
    os.kill(dead, signal.SIGTERM)
    until(lambda: not psutil.pid_exists(dead))
    control.ask(running.pid, {"ask": "status"})  # Answered only after the launcher has dealt with the exit.
    assert len({json.loads(get(port))["pid"] for _ in range(30)} - {dead}) == 1
