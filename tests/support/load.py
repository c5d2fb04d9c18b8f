"""A bounded HTTP load on loopback that sorts out how each request ends."""

import http.client
import json
import socket
import threading
import time
from collections import Counter

from cpulaunch.bench.load.http_load import _UnixConnection
from tests.support.running import PATIENCE, until

_MAX_REQUESTS = 50_000


def connection_to(port, timeout=PATIENCE):
    """`port` may be the path of a Unix socket."""
    if isinstance(port, int):
        return http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    return _UnixConnection(str(port), 0, timeout)


def exchange(connection, path):
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    with connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    if b" 200 " not in head.partition(b"\r\n")[0] or not body:
        raise ConnectionError(head)
    return body


def get(port, path="/", host="127.0.0.1"):
    """Return a response's body, waiting for the port to open."""

    def attempt():
        try:
            with socket.create_connection((host, port), PATIENCE) as connection:
                return exchange(connection, path)
        except ConnectionRefusedError:
            return None

    return until(attempt, f"port {port}")


def answering_pids(port, count, path="/", host="127.0.0.1"):
    """Ask until `count` different processes have answered, and return them."""
    pids = set()

    def enough():
        pids.add(json.loads(get(port, path, host))["pid"])
        return len(pids) >= count

    until(enough, f"answers from {count} workers")
    return pids


class ClientThreads:
    """Runs `_threads` inside a `with` block, and sets `_over` to end them."""

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()


class Load(ClientThreads):
    """`lost` counts requests that were connected and got no answer; `refused` those that never connected.

    With `keep_alive` each client reuses its connection, and does not retry a request that meets a closed one.
    """

    def __init__(self, port, path="/", clients=4, keep_alive=False, timeout=PATIENCE, requests=_MAX_REQUESTS):
        self._timeout, self._requests = timeout, requests
        self._headers = {} if keep_alive else {"Connection": "close"}
        self.served = Counter()
        self.lost = self.refused = 0
        self.slowest = 0.0
        self._lock, self._over = threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._client, args=(port, path)) for _ in range(clients)]

    def _client(self, port, path):
        deadline = time.monotonic() + 4 * PATIENCE
        connection = connection_to(port, self._timeout)
        for _ in range(self._requests):
            began = time.monotonic()
            if self._over.is_set() or began > deadline:
                break
            try:
                connection.request("GET", path, headers=self._headers)
                pid = json.load(connection.getresponse())["pid"]
                with self._lock:
                    self.served[pid] += 1
                    self.slowest = max(self.slowest, time.monotonic() - began)
                if self._headers:
                    connection.close()
            except (ConnectionRefusedError, FileNotFoundError):
                connection.close()
                self.refused += 1
                self._over.wait(0.01)
            except (OSError, ValueError, http.client.HTTPException):
                connection.close()
                with self._lock:
                    self.lost += 1
        connection.close()

    def wait_for_workers(self, count):
        until(lambda: len(self.served) >= count, f"answers from {count} workers")

    def wait_for_answers(self, count):
        until(lambda: sum(list(self.served.values())) >= count, f"{count} answers")
