"""`--health`: ask each worker by itself, and tell a hung one from a busy one."""

import socket
import time
from functools import partial
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import UP, SlotId, State
from cpulaunch.host import network
from cpulaunch.jobs.settings import Serving
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.health_check import Check
from cpulaunch.serving.worker_processes import Activity, WorkerProcesses

_INTERVAL = 5.0
_INTERVAL_UNTIL_READY = 0.2
_MAX_OPEN_CHECKS = 4
_TIMEOUTS_WHILE_BUSY = 3


class _Patient:
    def __init__(self) -> None:
        self.next_check = 0.0
        self.endpoint: Endpoint | None = None  # the one that has given a 2xx
        self.attempts = 0
        self.checks: list[Check] = []
        self.healthy = False
        self.last_answer = "no answer"
        self.deadline = inf
        self.extensions = 0
        self.activity: Activity | None = None


class Health:
    """A worker is ready at its first 2xx, and hung after the timeout without another."""

    def __init__(
        self, serving: Serving, loop: Loop, addresses: Addresses, console: Console, descendants: WorkerProcesses
    ) -> None:
        self._path = serving.health or "/"
        self._timeout = serving.health_timeout
        self._loop = loop
        self._addresses = addresses
        self._console = console
        self._descendants = descendants
        self._patients: dict[SlotId, _Patient] = {}
        self._warned = False

    def is_healthy(self, key: SlotId) -> bool:
        return key in self._patients and self._patients[key].healthy

    def open_checks(self, key: SlotId) -> int:
        return sum(check.pending for check in self._patients.get(key, _Patient()).checks)

    def last_answer(self, key: SlotId) -> str:
        return f"GET {self._path} gave {self._patients.get(key, _Patient()).last_answer}"

    def forget(self, key: SlotId) -> None:
        for check in self._patients.pop(key, _Patient()).checks:
            check.close()

    def postpone(self, seconds: float) -> None:
        for patient in self._patients.values():
            patient.deadline += seconds

    def next_look(self) -> float:
        return min((min(patient.next_check, patient.deadline) for patient in self._patients.values()), default=inf)

    def look(self, state: State, now: float) -> dict[SlotId, str]:
        """Start the checks that are due. Return the workers that are hung, each with what shows it."""
        up, hung = state.ids(*UP), {}
        for key in self._patients.keys() - up:
            self.forget(key)
        for key in up:
            patient = self._patients.setdefault(key, _Patient())
            if now >= patient.next_check:
                self._ask(key, patient, now)
            if now < patient.deadline:
                continue
            if self._is_busy(key, patient, now) or not self._is_asked_alone(patient.endpoint):
                patient.deadline = now + self._timeout
            else:
                patient.deadline, patient.healthy = inf, False
                hung[key] = f"{self.last_answer(key)} for {self._timeout:g} s"
        return hung

    def _ask(self, key: SlotId, patient: _Patient, now: float) -> None:
        for check in [check for check in patient.checks if not check.pending]:
            patient.checks.remove(check)
            check.close()
        if patient.checks:
            patient.last_answer = "no answer"
            patient.activity = patient.activity or Activity.of(self._descendants.pids_of(key), now)
            patient.next_check = now + self._timeout / _MAX_OPEN_CHECKS
        elif patient.endpoint:
            patient.next_check = now + min(_INTERVAL, self._timeout / _MAX_OPEN_CHECKS)
        else:
            patient.next_check = now + _INTERVAL_UNTIL_READY
        if len(patient.checks) >= _MAX_OPEN_CHECKS:
            patient.checks.pop().close()  # The oldest stay, as they are the nearest to being answered.
        endpoints = [patient.endpoint] if patient.endpoint else self._endpoints_of(key)
        if not endpoints:
            return
        patient.attempts += 1
        endpoint = endpoints[patient.attempts % len(endpoints)]  # Of several ports, one may be for metrics.
        try:
            connection = self._connect(key, endpoint)
        except OSError:
            return  # Its queue is full or its port closed, and the deadline runs on.
        patient.checks.append(Check(self._loop, connection, self._path, partial(self._answered, patient, endpoint)))

    def _endpoints_of(self, key: SlotId) -> list[Endpoint]:
        shared = {
            endpoint: listener.seats[key]
            for endpoint, listener in self._addresses.listeners.items()
            if key in listener.seats
        }
        if shared:
            return [endpoint for endpoint, seat in shared.items() if seat.accepts]
        return sorted(self._addresses.own_endpoints([key]).get(key, ()))

    def _connect(self, key: SlotId, endpoint: Endpoint) -> socket.socket:
        for listener in self._addresses.listeners.values():
            # An address that the worker had to itself becomes shared when its successor starts.
            if listener.endpoint.address[:2] == endpoint.address[:2] and key in listener.seats:
                return listener.visit(listener.seats[key])
        family, address = endpoint.nearby
        connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        connection.connect_ex(address)
        return connection

    def _answered(self, patient: _Patient, endpoint: Endpoint, status: int | None) -> None:
        patient.healthy = status is not None and 200 <= status < 300
        patient.last_answer = f"status {status}" if status else "no HTTP answer"
        patient.activity = None
        if patient.healthy:
            if patient.endpoint is None:
                self._is_asked_alone(endpoint)
            patient.endpoint, patient.deadline, patient.extensions = endpoint, time.monotonic() + self._timeout, 0

    def _is_busy(self, key: SlotId, patient: _Patient, now: float) -> bool:
        """A worker that works through its queue will reach the check. One that only computes may be in a loop."""
        before = patient.activity
        if before is None or not patient.healthy:
            return False
        activity = patient.activity = Activity.of(self._descendants.pids_of(key), now)
        if activity.closed_since(before) and self._has_queue(key, patient):
            return True
        patient.extensions += 1
        at_work = activity.closed_since(before) or activity.computed_since(before)
        return at_work and patient.extensions < _TIMEOUTS_WHILE_BUSY

    def _has_queue(self, key: SlotId, patient: _Patient) -> bool:
        if seats := self._addresses.seats_of(key):
            return not all(seat.is_idle for seat in seats)
        port = patient.endpoint.port if patient.endpoint else None
        return any(one.waiting for one in network.listening_sockets().values() if one.port == port)

    def _is_asked_alone(self, endpoint: Endpoint | None) -> bool:
        """Workers that share a port by themselves cannot be told apart, so none of them is judged. Warn once."""
        if endpoint is None:
            return True
        ours = self._addresses.inodes
        sockets = [one for inode, one in network.listening_sockets().items() if inode not in ours]
        alone = sum((one.host, one.port) == endpoint.address[:2] for one in sockets) <= 1
        if not alone and not self._warned:
            self._warned = True
            self._console.warn(
                f"the workers share {endpoint} by themselves, so --health cannot ask one alone and finds none hung; "
                "--base-port gives each its own"
            )
        return alone
