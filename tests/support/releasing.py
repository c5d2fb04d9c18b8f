"""A launch whose releases a test rolls out, with clients that never retry."""

import contextlib
import http.client
import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from tests.support.load import ClientThreads, connection_to
from tests.support.running import PATIENCE, run, until

SERVER = sys.executable, str(Path(__file__).with_name("release_server.py"))


def report(running):
    return json.loads(running.status("--json").stdout)


def releases(running):
    return [worker["release"] and worker["release"]["number"] for worker in report(running)["workers"]]


def serving(running, patience=PATIENCE - 5):
    result = run("status", "--pid", running.pid, "--wait", patience, timeout=patience + PATIENCE)
    assert result.returncode == 0, result.stdout + running.so_far()[-3000:]
    return running


def reload(running, *assignments):
    options = [word for one in assignments for word in ("--env", one)]
    return run("reload", "--pid", running.pid, *options, timeout=10 * PATIENCE)


def ask(port, method="GET", path="/", body=None):
    """Return the status and the body of one answer."""
    with contextlib.closing(connection_to(port)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json", "Connection": "close"})
        response = connection.getresponse()
        return response.status, response.read()


class Clients(ClientThreads):
    """Send one request again and again, with a pause between. `outcomes` counts each status and each error."""

    def __init__(self, port, *request, count=2, pause=0.02):
        self.outcomes, self.answers, self.latencies = Counter(), [], []
        self._over, self._lock = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=self._send, args=(port, request, pause)) for _ in range(count)]

    def _send(self, port, request, pause):
        for _ in range(50_000):
            began = time.monotonic()
            try:
                status, body = ask(port, *request)
            except (OSError, http.client.HTTPException) as error:
                status, body = repr(error), b""
            with self._lock:
                self.outcomes[status] += 1
                self.answers.append(body)
                self.latencies.append(time.monotonic() - began)
            if self._over.wait(pause):
                return

    def next_answers(self, count):
        """Wait for answers to requests that are sent from now on, and return them."""
        first = len(self.answers) + len(self._threads)
        until(lambda: len(self.answers) >= first + count, f"{count} answers")
        return self.answers[first : first + count]
