"""A worker gets its signal only once it owes no answer. The server here dies of TERM, as Flask's does."""

import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cpulaunch.linux import connections
from tests.support.load import Load, get
from tests.support.running import PATIENCE, ROOT, WORKER, alive, free_ports, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]


@pytest.fixture
def under_way():
    """Send a request, and return its future once a worker has accepted it."""
    with ThreadPoolExecutor() as pool:

        def send(port, path):
            future = pool.submit(get, port, path)
            until(lambda: any(inode and one.has_received for inode, one in connections.established({port})))
            return future

        yield send


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_kernel_tells_who_spoke_last(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection((host, port)) as client, listener.accept()[0] as server:
            inode = os.fstat(server.fileno()).st_ino
            assert dict(connections.established({port}))[inode][2:] == (False, False)
            for sender, expected in (client, (False, True)), (server, (True, True)):
                time.sleep(0.05)
                sender.send(b".")
                seen = dict(connections.established({port}))[inode]
                assert (seen[2:], seen.last_sent < seen.last_received) == (expected, sender is server)


@pytest.mark.parametrize("ports", [None, "--listen", "--base-port"])
def test_a_reload_waits_longer_than_the_grace_for_a_request(service, under_way, ports):
    running = service("--supervise", "--grace", 0.5, ports=ports).wait_until_serving()
    old, request = running.pids(), under_way(running.port, "/sleep/2.5")
    result = running.reload()
    assert (result.returncode, "warning" in result.stdout, [json.loads(request.result())["pid"]]) == (0, False, old)


def test_so_does_a_stop_within_the_grace(service, under_way):
    running = service("-n", 2).wait_until_serving()
    request = under_way(running.port, "/sleep/1.5")
    running.signal(signal.SIGTERM)
    assert json.loads(request.result())["version"] == "one"


def test_an_answer_that_is_streamed_with_pauses_is_finished(launch, under_way):
    port = free_ports()
    code = f"""
from tests.support.http_server import *
def stream(self):
    self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    for _ in range(2):
        time.sleep(2)
        self.wfile.write(b".")
Who.do_GET = stream
serve(bound({port}))"""
    running = launch("--listen", f"127.0.0.1:{port}", sys.executable, "-c", code, cwd=ROOT)
    running.expect("the worker serves")
    request = under_way(port, "/")
    assert (running.reload().returncode, request.result()) == (0, b"..")


def test_a_client_that_has_shut_its_sending_half_is_answered(service):
    running = service(ports="--listen").wait_until_serving()
    with socket.create_connection(("127.0.0.1", running.port), PATIENCE) as connection:
        connection.sendall(b"GET /sleep/2.5 HTTP/1.0\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)
        assert (running.reload().returncode, connection.recv(12)[9:]) == (0, b"200")


def test_reload_says_when_a_worker_ends_on_its_keep_alive_clients(launch):
    port = free_ports()
    code = f"""
from tests.support.http_server import *
def slow(self):
    time.sleep(0.3)
    self.wfile.write(b'HTTP/1.1 200 OK\\r\\nContent-Length: 10\\r\\n\\r\\n{{"pid": 1}}')
    self.close_connection = False
Who.do_GET = slow
serve(bound({port}))"""
    running = launch("--listen", f"127.0.0.1:{port}", sys.executable, "-c", code, cwd=ROOT)
    running.expect("the worker serves")
    with Load(port, clients=1, keep_alive=True) as load:
        load.wait_for_answers(2)
        result = running.reload()
    assert (load.lost > 0, "--balance requests" in result.stdout) == (True, True)


def test_and_when_it_ends_in_a_long_pause_of_an_answer(launch, under_way):
    port = free_ports()
    code = f"""
from tests.support.http_server import *
Who.do_GET = lambda self: (time.sleep(0.1), self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n"), time.sleep(600))
serve(bound({port}))"""
    running = launch("--listen", f"127.0.0.1:{port}", "--drain-timeout", 6, sys.executable, "-c", code, cwd=ROOT)
    running.expect("the worker serves")
    under_way(port, "/")
    assert "requests may be lost" in running.reload().stdout


def test_a_connection_that_asks_nothing_holds_nobody_up(service):
    running = service(ports="--listen").wait_until_serving()
    with socket.create_connection(("127.0.0.1", running.port), PATIENCE):
        assert running.reload().returncode == 0


def test_reload_says_when_a_request_outlasts_the_drain_timeout(service):
    running = service("--drain-timeout", 1, ports="--listen").wait_until_serving()
    with socket.create_connection(("127.0.0.1", running.port), PATIENCE) as connection:
        connection.sendall(b"GET /deadlock HTTP/1.0\r\n\r\n")
        running.expect("deadlock in")
        assert "requests may be lost; raise --drain-timeout" in running.reload().stdout


def test_and_whom_it_waits_for_and_when_that_one_has_to_be_killed(launch):
    running = launch("--ready-after", 0.5, "--drain-timeout", 8, *WORKER, "stubborn")
    (old,) = running.ready(1)
    running.expect("the worker serves")
    result = running.reload()
    assert "waiting for the old worker 0" in result.stderr
    assert ("was killed" in result.stdout, alive(old["pid"])) == (True, False)
