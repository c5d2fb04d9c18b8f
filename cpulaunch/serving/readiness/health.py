"""`--health`: ask one worker again and again, and keep its answers."""

import contextlib
import re
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

from cpulaunch.jobs.settings import Serving
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.exchange import Exchange, http_get
from cpulaunch.serving.readiness import grpc_check

_INTERVAL = 5.0
_INTERVAL_UNTIL_READY = 0.2
_MAX_OPEN_CHECKS = 4
_ANSWER_LIMIT = 1 << 20


def _read_http(answer: bytes) -> tuple[bool, str] | None:
    status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", answer)
    return status and (status[1].startswith(b"2"), f"status {int(status[1])}")


class Health:
    """Of several ports it tries each in turn, and keeps to the first that gives a 2xx."""

    def __init__(self, loop: Loop, serving: Serving, is_in_worker: Callable[[int], bool]) -> None:
        assert serving.health
        self._loop = loop
        self._path = serving.health
        self._is_grpc = serving.protocol == "grpc"
        self._timeout = serving.health_timeout
        self._is_in_worker = is_in_worker
        self._open: list[Exchange] = []
        self._pending: list[Exchange] = []
        self._attempts = 0
        self._last_answer = "no answer"
        self.endpoint: Endpoint | None = None
        self.next_check = 0.0
        self.is_healthy = False
        self.healthy_at: float | None = None
        self.unanswered = 0  # checks since the last answer, which may all wait in the worker's queue

    def __str__(self) -> str:
        return f"{'the gRPC health check of' if self._is_grpc else 'GET'} {self._path} gave {self._last_answer}"

    def ask(self, ports: Mapping[Endpoint, Callable[[], socket.socket]], now: float) -> None:
        """Start a check. `ports` has the way to connect to this worker on each of its own."""
        if self._pending:
            self._last_answer = "no answer"
        is_awaited = self.endpoint is None and not self._pending
        interval = _INTERVAL_UNTIL_READY if is_awaited else min(_INTERVAL, self._timeout / _MAX_OPEN_CHECKS)
        self.next_check = now + interval
        if len(self._pending) >= _MAX_OPEN_CHECKS:
            self._pending.pop()  # The oldest stay, as they are the nearest to being answered.
        for check in set(self._open) - set(self._pending):
            check.close()
        self._open = list(self._pending)
        endpoints = sorted(endpoint for endpoint in ports if self.endpoint in (None, endpoint))
        if endpoints:
            self._attempts += 1
            endpoint = endpoints[self._attempts % len(endpoints)]
            request = grpc_check.request(self._path) if self._is_grpc else http_get(self._path)
            with contextlib.suppress(OSError):  # Its queue is full or its port closed, and its time runs on.
                check = Exchange(self._loop, ports[endpoint](), request, partial(self._heard, endpoint), _ANSWER_LIMIT)
                self._open.append(check)
                self._pending.append(check)
                self.unanswered += 1

    def _heard(self, endpoint: Endpoint, check: Exchange) -> None:
        """The rest of an HTTP answer is still read, since closing early would put a reset in the server's log."""
        if check not in self._pending:
            return
        outcome = (grpc_check.read if self._is_grpc else _read_http)(bytes(check.answer))
        if not (outcome or check.is_over):
            return
        self._pending.remove(check)
        self.unanswered = len(self._pending)
        if self._is_grpc:
            check.close()
        if check.sender and not self._is_in_worker(check.sender):
            return  # Another worker has taken it from the queue that they share.
        self.is_healthy, self._last_answer = outcome or (False, f"no {'gRPC' if self._is_grpc else 'HTTP'} answer")
        if self.is_healthy:
            self.endpoint, self.healthy_at = endpoint, time.monotonic()

    def close(self) -> None:
        for check in self._open:
            check.close()
