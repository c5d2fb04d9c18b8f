"""A launch under a service manager: its watchdog, and the socket that it passes in."""

import contextlib
import signal
import socket
import sys

import pytest

from tests.support.running import CPULAUNCH, PATIENCE, WORKER, reports

pytestmark = pytest.mark.usefixtures("two_cpus")

ACTIVATE = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execve(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_FDS": "1", "LISTEN_PID": str(os.getpid())})"""
DESCRIBE = """
import os, socket
listener = socket.socket(fileno=3)
print("up", flush=True)
while True:
    with listener.accept()[0] as client:
        if client.recv(1):
            has_no_delay = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            client.sendall(f"{has_no_delay} {os.environ.get('LISTEN_PIDFDID')}".encode())"""


@pytest.fixture
def manager(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(str(tmp_path / "notify"))
        channel.settimeout(PATIENCE)
        yield channel


def unit(manager, **more):
    return {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "200000", **more}


def messages(manager, silence):
    """Return what the manager is told until nothing has come for `silence` seconds, or 100 messages have."""
    manager.settimeout(silence)
    found = []
    with contextlib.suppress(TimeoutError):
        while len(found) < 100:
            found.append(manager.recv(99))
    return found


@pytest.mark.slow
def test_the_watchdog_is_fed_until_no_worker_serves(launch, manager):
    options = "-n", 2, "--ready-after", 0.3, "--restart", "always", "--restart-delay", 10
    running = launch(*options, *WORKER, "serve", env=unit(manager))
    running.ready(2)
    assert set(iter(lambda: manager.recv(99), b"READY=1")) == {b"WATCHDOG=1"}
    assert [manager.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    running.signal(signal.SIGRTMIN)
    assert len(messages(manager, 0.5)) < 100
    assert running.process.poll() is None


def test_workers_get_nothing_of_a_watchdog_and_anothers_is_not_fed(manager):
    variables = unit(manager, WATCHDOG_PID="1")
    workers = reports("-n", 2, env=variables | {"REPORT": " ".join(variables)})
    assert [worker["env"] for worker in workers] == [dict.fromkeys(variables)] * 2
    assert b"WATCHDOG=1" not in messages(manager, 0.01)


@pytest.mark.parametrize(("fact", "expected"), [(0, b"1"), (1, b"None")], ids=["TCP_NODELAY", "LISTEN_PIDFDID"])
def test_a_socket_that_is_passed_in_is_like_that_of_listen(launch, fact, expected):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = "-c", ACTIVATE, listener.fileno(), CPULAUNCH, "-n", 2, sys.executable, "-c", DESCRIBE
        running = launch(*command, program=sys.executable, pass_fds=[listener.fileno()], env={"LISTEN_PIDFDID": "7"})
        running.expect("^up", 2)
        with socket.create_connection(listener.getsockname(), PATIENCE) as client:
            client.sendall(b"?")
            assert client.recv(99).split()[fact] == expected
