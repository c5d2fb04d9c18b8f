"""`--health`: ask one worker again and again, and keep its answers."""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.health_check import Check

_INTERVAL = 5.0
_INTERVAL_UNTIL_READY = 0.2
_MAX_OPEN_CHECKS = 4


class Health:
    """Of several ports it tries each in turn, and keeps to the first that gives a 2xx."""

    def __init__(self, loop: Loop, path: str, timeout: float) -> None:
        self._loop = loop
        self._path = path
        self._timeout = timeout
        self._checks: list[Check] = []
        self._attempts = 0
        self._last_answer = "no answer"
        self.endpoint: Endpoint | None = None
        self.next_check = 0.0
        self.is_healthy = False
        self.healthy_at: float | None = None
        self.unanswered = 0  # checks since the last answer, which may all wait in the worker's queue

    def __str__(self) -> str:
        return f"GET {self._path} gave {self._last_answer}"

    def ask(self, ports: Mapping[Endpoint, Callable[[], socket.socket]], now: float) -> None:
        """Start a check. `ports` has the way to connect to this worker on each of its own."""
        for check in [check for check in self._checks if not check.pending]:
            self._checks.remove(check)
            check.close()
        if self._checks:
            self._last_answer = "no answer"
        is_awaited = self.endpoint is None and not self._checks
        interval = _INTERVAL_UNTIL_READY if is_awaited else min(_INTERVAL, self._timeout / _MAX_OPEN_CHECKS)
        self.next_check = now + interval
        if len(self._checks) >= _MAX_OPEN_CHECKS:
            self._checks.pop().close()  # The oldest stay, as they are the nearest to being answered.
        endpoints = sorted(endpoint for endpoint in ports if self.endpoint in (None, endpoint))
        if endpoints:
            self._attempts += 1
            endpoint = endpoints[self._attempts % len(endpoints)]
            with contextlib.suppress(OSError):  # Its queue is full or its port closed, and its time runs on.
                self._checks.append(Check(self._loop, ports[endpoint](), self._path, partial(self._answered, endpoint)))
                self.unanswered += 1

    def _answered(self, endpoint: Endpoint, status: int | None) -> None:
        self.is_healthy = status is not None and 200 <= status < 300
        self._last_answer = f"status {status}" if status else "no HTTP answer"
        self.unanswered = sum(check.pending for check in self._checks)
        if self.is_healthy:
            self.endpoint, self.healthy_at = endpoint, time.monotonic()

    def close(self) -> None:
        for check in self._checks:
            check.close()
