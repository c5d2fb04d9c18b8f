"""New connections go to the worker with the least to do, and never do much worse than at random."""

import contextlib
import json
import signal
import socket
import sys
import time
from collections import Counter

import psutil
import pytest

from cpulaunch.core.supervision import Connection
from cpulaunch.serving.kernel import least_busy
from cpulaunch.serving.kernel.least_busy import Arrivals, Budget
from tests.support.load import get
from tests.support.running import PATIENCE, UNPRIVILEGED, free_ports, until

SERVER = """
import json, os, sys, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        rank = os.environ["CPULAUNCH_WORKER_RANK"]
        if self.path == "/hold" or (self.path == "/hold-unless-0" and rank != "0"):
            os.write(1, json.dumps({"event": "held", "rank": int(rank)}).encode() + b"\\n")
            self.rfile.read(1)
            self.close_connection = True
            return
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 1\\r\\n\\r\\n" + rank.encode())
    def log_message(self, *_): pass
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("loads", "burst", "chosen"),
    [
        ([0, 0, 0], 1, {0, 1, 2}),
        ([1, 0, 1, 0], 1, {1, 3}),
        ([0.5, 0, 2], 1, {1}),
        ([1 / 3] * 7, 1, set(range(7))),
        ([1, 0, 1, 5], 2, {0, 1, 2}),
        ([1, 0, 1, 5], 16, {0, 1, 2, 3}),
    ],
)
def test_a_burst_widens_the_choice(loads, burst, chosen):
    assert least_busy.candidates(dict(enumerate(loads)), burst) == chosen


@pytest.mark.parametrize(
    ("connection", "unanswered", "in_use"),
    [
        (Connection(90, 90, has_sent=False), True, False),
        (Connection(0.1, 0.1, has_sent=False, has_received=False), True, False),
        (Connection(5, 5, has_sent=False, has_received=False), False, False),
        (Connection(0.1, 30), False, True),
        (Connection(5, 6), False, False),
        (Connection(6, 5), False, False),
        (Connection(600, 500), False, False),
    ],
)
def test_what_counts_as_work(connection, unanswered, in_use):
    assert (least_busy.is_unanswered(connection), least_busy.is_in_use(connection)) == (unanswered, in_use)
    assert least_busy.load(0, 0, 10_000) < least_busy.load(1, 0, 0)


@pytest.mark.parametrize(
    ("loads", "arrivals", "preferred", "next_look"),
    [
        ([0, 0, 0], Arrivals(100), None, None),
        ([1, 0, 0], Arrivals(100), {1, 2}, 100.04),
        ([1, 2, 1], Arrivals(100), {0, 2}, 100.01),
        ([1, 0, 0], Arrivals(99.6), {1, 2}, 100.1),
        ([1, 0, 0], Arrivals(90), {1, 2}, 100.25),
        ([1, 0, 0], Arrivals(0), {1, 2}, 100.25),
        ([1, 0, 3], Arrivals(100, burst=4), {0, 1}, 100.001),
        ([1, 0, 3], Arrivals(99.9, burst=2), {1}, 100.04),
        ([1, 0, 3], Arrivals(99.9, last_burst=8), {0, 1, 2}, 100.04),
    ],
)
def test_who_is_preferred_at_100_and_until_when(loads, arrivals, preferred, next_look):
    decision = least_busy.decide([dict(enumerate(loads))], arrivals, 100)
    assert (decision and decision[:2]) == (preferred and ([preferred], pytest.approx(next_look)))


def test_a_request_that_others_keep_overtaking_outweighs_any_queue():
    weights = [least_busy.load(1, 0, 0, overtaken) for overtaken in (0, 1, 3, 1e6)]
    assert weights == pytest.approx([1, 1, 2, 3], abs=0.001)
    assert least_busy.load(1, 0, 0, 20, longest_queue=9) > least_busy.load(10, 9, 0)


def test_each_port_has_a_choice_of_its_own():
    assert least_busy.decide([{0: 1, 1: 0}, {0: 1, 2: 2}], Arrivals(100), 100).preferred == [{1}, {0}]


@pytest.mark.parametrize(
    ("before", "count", "burst", "last_burst"),
    [
        (Arrivals(), 1, 1, 0),
        (Arrivals(99.9995, burst=3, last_burst=2), 2, 5, 2),
        (Arrivals(99, burst=12), 1, 1, 6),
        (Arrivals(99, burst=500), 1, 1, 32),
        (Arrivals(99, last_burst=6), 3, 3, 5),
    ],
)
def test_a_burst_is_remembered_and_then_forgotten(before, count, burst, last_burst):
    assert least_busy.after_arrival(before, count, 100, 100) == (100, burst, last_burst)


@pytest.mark.parametrize(
    ("surveyed_at", "arrived_at", "busy_since", "is_arrival", "is_due"),
    [
        (99.4, 99.5, 99, False, True),
        (99.6, 99.7, 99, False, False),
        (99.4, 99.5, 99, True, False),
        (99.4, 99, 99, False, False),
        (98.9, 98, 99, True, True),
        (90, 99.9, 99.9, False, False),
    ],
)
def test_when_the_connections_are_listed(surveyed_at, arrived_at, busy_since, is_arrival, is_due):
    assert least_busy.is_survey_due(surveyed_at, arrived_at, busy_since, 100, is_arrival) is is_due


@pytest.mark.parametrize(
    ("workers", "part_of_a_cpu", "is_spent"), [(2, 0.07, False), (2, 0.1, True), (64, 0.45, False), (64, 0.6, True)]
)
def test_choosing_may_take_only_a_part_of_a_cpu(workers, part_of_a_cpu, is_spent):
    budget = Budget()
    for step in range(1000):
        budget = least_busy.after_paying(budget, part_of_a_cpu / 100, workers, step / 100)
    assert budget.is_spent is is_spent


class Clients(contextlib.ExitStack):
    def send(self, path):
        connection = self.enter_context(socket.create_connection(("127.0.0.1", self.port), PATIENCE))
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
        return connection

    def rank(self):
        with self.send("/") as connection:
            return int(connection.recv(100)[-1:])

    def hold(self, path="/hold"):
        """Leave a worker busy, and return once the launcher has had its turn."""
        self.held += 1
        self.send(path)
        ranks = [event["rank"] for event in self.running.events("held", self.held)]
        self.running.status()
        return ranks


@pytest.fixture
def clients(launch):
    with Clients() as made:
        made.port, made.held = free_ports(), 0
        made.running = launch("-n", 4, sys.executable, "-c", SERVER, made.port, before=UNPRIVILEGED)
        made.running.expect("all 4 workers serve")
        yield made


def paced(ask, count):
    """Slowly enough not to be a burst."""
    return Counter(time.sleep(0.02) or ask() for _ in range(count))


def test_each_request_finds_a_worker_with_the_least_to_do(clients):
    for _ in range(8):
        ranks = clients.hold()
    assert sorted(ranks[:4]) == sorted(ranks[4:]) == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_worker_in_a_long_request_is_spared_until_the_launcher_is_suspended(clients):
    (busy,) = clients.hold()
    time.sleep(2)
    assert busy not in paced(clients.rank, 30)
    clients.running.signal(signal.SIGSTOP)
    until(lambda: clients.rank() == busy, "an even spread")
    assert len(Counter(clients.rank() for _ in range(100))) == 4
    clients.running.signal(signal.SIGCONT)
    until(lambda: busy not in paced(clients.rank, 30), "steering by load")


@pytest.mark.slow
def test_idle_connections_are_no_work(clients):
    spared = {clients.hold()[-1] for _ in range(3)}
    kept = paced(lambda: int(clients.send("/").recv(100)[-1:]), 3)
    time.sleep(2.5)
    (idle,) = {0, 1, 2, 3} - spared
    assert (idle in kept, clients.hold()[-1]) == (True, idle)


@pytest.mark.slow
def test_no_short_request_waits_behind_a_long_one_beside_an_idle_worker(service):
    running = service("-n", 2).wait_until_serving()
    with socket.create_connection(("127.0.0.1", running.port), PATIENCE) as long_request:
        long_request.sendall(b"GET /deadlock HTTP/1.0\r\n\r\n")
        busy = int(running.expect(r"deadlock in (\d+)\n")[0])
        running.status()
        answered = paced(lambda: json.loads(get(running.port))["pid"], 150)
    assert (busy in answered, sum(answered.values())) == (False, 150)


@pytest.mark.slow
def test_steering_goes_on_after_all_workers_have_loaded_again_slowly(launch, tmp_path):
    with Clients() as clients:
        clients.port, clients.held, pause = free_ports(), 0, tmp_path / "pause"
        pause.write_text("0")
        slowly = "sh", "-c", f'sleep "$(cat {pause})"; exec "$@"', "sh", sys.executable, "-c", SERVER, clients.port
        running = clients.running = launch("-n", 4, "--restart", "always", *slowly)
        running.expect("all 4 workers serve")
        pause.write_text("8")
        for worker in json.loads(running.status("--json").stdout)["workers"]:
            psutil.Process(worker["pid"]).kill()
        running.expect("restarting", 4)
        while running.status().returncode:
            clients.send("/").close()
        time.sleep(1.5)
        paced(clients.rank, 40)
        for _ in range(4):
            ranks = clients.hold()
    assert (sorted(ranks), "cannot steer" in running.so_far()) == ([0, 1, 2, 3], False)


@pytest.mark.slow
def test_idle_workers_that_block_in_accept_both_get_requests(launch):
    port = free_ports()
    code = """
import os, socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with listener.accept()[0] as connection:
        if connection.recv(1000):
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % os.getpid())"""
    launch("-n", 2, "--listen", f"127.0.0.1:{port}", sys.executable, "-c", code, port).expect("all 2 workers serve")
    paced(lambda: get(port), 70)  # The launcher learns it from a survey in which the worker is idle.
    assert sorted(count > 5 for count in paced(lambda: get(port), 60).values()) == [True, True]


def test_the_loss_of_the_helper_is_said_and_the_spread_is_even_again(clients):
    (busy,) = clients.hold()
    (helper,) = [one for one in psutil.Process(clients.running.pid).children() if "failsafe" in one.cmdline()[-1]]
    helper.kill()
    clients.running.expect("cannot steer by load")
    until(lambda: clients.rank() == busy, "an even spread")
    assert json.loads(clients.running.status("--json").stdout)["serving"]
