"""`--health`: ask one worker again and again, and keep its answers."""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

from cpulaunch.jobs.protocols import PROTOCOLS
from cpulaunch.jobs.settings import Serving
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.exchange import Exchange
from cpulaunch.serving.readiness import grpc_check, http_check

_INTERVAL = 5.0
_INTERVAL_UNTIL_READY = 0.2
_MAX_OPEN_CHECKS = 4
_ANSWER_LIMIT = 1 << 20
_CHECKS = {"http": http_check, "grpc": grpc_check}


class Health:
    """Checks one worker. It tries each of the worker's ports in turn, and keeps to the first that gives a 2xx."""

    def __init__(self, loop: Loop, serving: Serving, is_in_worker: Callable[[int], bool]) -> None:
        assert serving.health
        self._loop = loop
        self._path = serving.health
        self._check = _CHECKS[PROTOCOLS[serving.protocol].health_check]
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
        return f"{self._check.ACTION} {self._path} gave {self._last_answer}"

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
            request = self._check.request(self._path)
            with contextlib.suppress(OSError):  # Its queue is full or its port closed, and its time runs on.
                check = Exchange(self._loop, ports[endpoint](), request, partial(self._heard, endpoint), _ANSWER_LIMIT)
                self._open.append(check)
                self._pending.append(check)
                self.unanswered += 1

    def _heard(self, endpoint: Endpoint, check: Exchange) -> None:
        """Record the outcome of a check, once enough of its answer has come."""
        if check not in self._pending:
            return
        outcome = self._check.read(bytes(check.answer))
        if not (outcome or check.is_over):
            return
        self._pending.remove(check)
        self.unanswered = len(self._pending)
        if not self._check.CLOSES_AFTER_ANSWER:
            check.close()
        if check.sender and not self._is_in_worker(check.sender):
            return  # Another worker has taken it from the queue that they share.
        self.is_healthy, self._last_answer = outcome or (False, f"no {self._check.NAME} answer")
        if self.is_healthy:
            self.endpoint, self.healthy_at = endpoint, time.monotonic()

    def close(self) -> None:
        for check in self._open:
            check.close()
