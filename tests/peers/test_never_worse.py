"""The launcher loses, refuses and cuts short nothing that the server alone does not.

Each cell runs one kind of traffic through one event twice: under `cpulaunch -n 2`, and without it. Without it, a TERM
goes to the bare server, a reload is gunicorn's HUP, and a scale is gunicorn's TTOU. `pytest -rP` shows the outcomes.
"""

import contextlib
import itertools
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.peers import traffic
from tests.support.running import CPULAUNCH, ROOT, UNPRIVILEGED, Launch, alive, free_ports, until

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]

SERVERS = "uvicorn", "gunicorn", "flask", "aiohttp", "http.server", "grpcio"
WITH_WEBSOCKETS = "uvicorn", "aiohttp"
EVENTS = {"TERM": signal.SIGTERM, "reload": signal.SIGHUP, "scale": signal.SIGTTOU}
# What is true when nothing has gone wrong.
TRAFFIC = {
    "long_request": {"answered"},
    "keep_alive": {"none_lost", "none_refused"},
    "late_first_byte": {"none_lost", "none_refused"},
    "stream_with_pauses": {"answered"},
    "websocket": {"closed_by_the_server", "handler_finished"},
    "new_client": set(),
    "slow_shutdown_handler": {"handler_finished"},
    "model_in_a_subprocess": {"answered"},
}
# Every run of CI has these cells, in which nothing may go wrong whatever the other run does.
SAMPLE = {
    ("uvicorn", "long_request", "TERM"),
    ("uvicorn", "websocket", "TERM"),
    ("uvicorn", "new_client", "TERM"),
    ("http.server", "late_first_byte", "reload"),
    ("http.server", "keep_alive", "reload"),
    ("aiohttp", "keep_alive", "reload"),
    ("aiohttp", "websocket", "reload"),
    ("grpcio", "long_request", "reload"),
    ("gunicorn", "keep_alive", "scale"),
    ("flask", "new_client", "TERM"),
}
_EVENT_PATIENCE = 15


def command(server, kind, port, workers=1):
    if server != "gunicorn":
        return sys.executable, "compared.py", server, port
    app = ("-k", "asgi", "compared:asgi") if kind == "websocket" else ("compared:wsgi",)
    return "gunicorn", "--log-level", "warning", "--bind", f"127.0.0.1:{port}", "--workers", workers, *app


class Run:
    """One server, which meets one event. `ended` tells whether that came to its end in time, and well."""

    def __init__(self, server, kind, event, port, is_launched):
        self.port, self.is_stop, self.ended = port, event == "TERM", False
        self._event, self._is_launched = event, is_launched
        if not (is_launched or self.is_stop):
            server = "gunicorn"
        self._workers = 1 if self.is_stop and not is_launched else 2
        words = command(server, kind, port, 1 if is_launched else self._workers)
        options = ()
        if server == "grpcio" and kind in ("keep_alive", "new_client") and is_launched:
            # A grpcio server that stops cancels a call that arrives in that instant. The manual's command avoids it.
            options = "--listen", f"127.0.0.1:{port}", "--protocol", "grpc"
            words = *words[:-1], "{port}"
        program, *arguments = (CPULAUNCH, "-n", 2, *options, "--", *words) if is_launched else words
        shutdown = {"websocket": 1.2, "slow_shutdown_handler": 9 if self.is_stop else 1.2}.get(kind, 0)
        details = {"before": UNPRIVILEGED, "cwd": ROOT / "tests" / "peers" / "servers", "program": program}
        self.server = Launch(arguments, env={"SHUTDOWN_SECONDS": str(shutdown)}, **details)
        self._client = traffic.GrpcClient if server == "grpcio" else traffic.HttpClient

    def client(self):
        return self._client(self.port)

    def wait_until_serving(self):
        self._pids = [int(pid) for pid in self.server.expect(r"loaded in (\d+)\n", self._workers)]
        if self._is_launched:
            assert self.server.status("--wait", 25).returncode == 0
        until(lambda: traffic.ask_once(self, "/sleep/0") == "answered")

    def event(self):
        deadline = time.monotonic() + _EVENT_PATIENCE
        if self._is_launched and not self.is_stop:
            words = ["scale", "1"] if self._event == "scale" else ["reload"]
            with contextlib.suppress(subprocess.TimeoutExpired):
                change = [CPULAUNCH, *words, "--pid", str(self.server.pid)]
                self.ended = subprocess.run(change, capture_output=True, timeout=2 * _EVENT_PATIENCE).returncode == 0
            return
        self.server.signal(EVENTS[self._event])
        watched, staying = ([self.server.pid], 0) if self.is_stop else (self._pids, self._event == "scale")
        while not self.ended and time.monotonic() < deadline:
            time.sleep(0.05)
            self.ended = sum(map(alive, watched)) <= staying


def outcome(server, kind, event, port, is_launched):
    run = Run(server, kind, event, port, is_launched)
    with contextlib.closing(run.server):
        run.wait_until_serving()
        facts = getattr(traffic, kind)(run)
        return facts | ({"ended"} if run.ended else set()), run.server.so_far()[-1500:]


@pytest.mark.parametrize(
    ("server", "kind", "event"),
    [
        pytest.param(*cell, marks=() if cell in SAMPLE else pytest.mark.thorough)
        for cell in itertools.product(SERVERS, TRAFFIC, EVENTS)
        if cell[1] != "websocket" or cell[0] in WITH_WEBSOCKETS
    ],
)
def test_the_launcher_is_never_the_worse(server, kind, event):
    port = free_ports(2)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(outcome, server, kind, event, port + index, bool(index)) for index in range(2)]
    (alone, _), (launched, output) = (run.result() for run in runs)
    verdict = "better" if launched > alone else "the same" if launched == alone else "worse"
    print(f"{server} {kind} {event}: {verdict}", sorted(alone), sorted(launched))
    assert launched >= alone | (TRAFFIC[kind] | {"ended"} if (server, kind, event) in SAMPLE else set()), output


def test_a_worker_that_answers_others_is_not_hung(service):
    """Its loop is blocked by one request after another, so the health check waits for all of them."""
    running = service("--health", "/health", "--health-timeout", 2, server="uvicorn", ports="--listen")
    before = running.wait_until_serving().pids()
    with contextlib.ExitStack() as opened:
        clients = [opened.enter_context(socket.create_connection(("127.0.0.1", running.port), 30)) for _ in range(10)]
        time.sleep(0.3)
        for client in clients:
            client.sendall(b"GET /sleep/0.5 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert [client.recv(12)[9:] for client in clients] == [b"200"] * 10
    assert running.pids() == before


GRPC_ON_THE_MAIN_THREAD = """
import queue, sys, time, grpc
from concurrent.futures import ThreadPoolExecutor
work = queue.Queue()
def ask(path, _):
    work.put(answer := queue.Queue())
    print("began", flush=True)
    yield answer.get() if path == b"/" else time.sleep(600)
methods = {"Ask": grpc.unary_stream_rpc_method_handler(ask)}
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Model", methods)])
server.add_insecure_port("127.0.0.1:" + sys.argv[1])
server.start()
print("listening", flush=True)
while True:
    answer = work.get()
    time.sleep(0.5)
    answer.put(b"...")
"""


def test_a_grpc_call_that_needs_the_main_thread_is_answered_and_an_endless_one_holds_up_no_stop(launch):
    port = free_ports()
    running = launch("--supervise", "--grace", 4, sys.executable, "-c", GRPC_ON_THE_MAIN_THREAD, port)
    running.expect("listening")
    with contextlib.closing(traffic.GrpcClient(port)) as client, ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.ask, path) for path in ("/", "/endless")]
        running.expect("began", 2)
        running.signal(signal.SIGTERM)
        assert (running.finish(), [bool(call.exception()) for call in calls]) == (143, [False, True])
