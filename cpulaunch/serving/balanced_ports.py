"""`--balance requests`: who serves is decided as on any port, and HAProxy is told instead of the kernel."""

import contextlib
import os

from cpulaunch.console import Console
from cpulaunch.core.supervision import SETTLE, Phase, SlotId, State, Traffic
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.loop import EVENT_READ, Loop, is_ready
from cpulaunch.serving.haproxy import Haproxy
from cpulaunch.serving.listener import Seat
from cpulaunch.serving.ports import Ports
from cpulaunch.serving.private_addresses import PrivateAddresses
from cpulaunch.serving.worker_processes import WorkerProcesses


class BalancedPorts(Ports):
    """Requests wait in HAProxy's one queue, and go to a worker that has a free place."""

    def __init__(self, prepared: Prepared, loop: Loop, console: Console, descendants: WorkerProcesses) -> None:
        addresses = PrivateAddresses(prepared, console, descendants)
        super().__init__(prepared, addresses, loop, console, descendants)
        self._private = addresses
        self._haproxy = Haproxy(prepared, addresses.public, loop, console)
        self._chosen: set[SlotId] = set()
        self._quiet_since: float | None = None  # in a stop

    def open(self) -> None:
        self._haproxy.start()

    def close(self) -> None:
        self._haproxy.turn_away_the_rest()
        self._haproxy.close()

    def adopt(self, prepared: Prepared) -> None:
        self._haproxy.adopt(prepared)

    @property
    def steers(self) -> bool:
        return True

    def traffic(self) -> Traffic:
        return self._haproxy.traffic()

    def ended(self, key: SlotId, status: int, state: State) -> str | None:
        advice = super().ended(key, status, state)
        self._haproxy.retire(key)
        return advice

    def follow(self, state: State) -> None:
        listeners = {key: listener for listener in self._addresses.listeners.values() for key in listener.seats}
        seats = {key: listener.seats[key] for key, listener in listeners.items()}
        if state.stopping:  # They work off the queue together.
            self._chosen &= state.ids(Phase.DRAINING) & seats.keys()
        else:
            self._chosen = self._accepting(seats, state)
        self._haproxy.steer({key: listeners[key].endpoint.port for key in self._chosen})
        for key, seat in seats.items():
            is_gone = key not in state.slots or state.slots[key].phase is Phase.DONE
            if is_gone or state.slots[key].phase is Phase.WAITING or seat.abandoned:
                self._haproxy.retire(key)
                self._hand_back(seat)
            if is_gone:
                listeners[key].discard(key)
        self._addresses.close_empty(state.stopping)

    def _hand_back(self, seat: Seat) -> None:
        """What a worker has left unaccepted never reached it, so any other may have it, whatever its method."""
        if seat.is_idle or not seat.listens:
            return
        descriptor = seat.socket.fileno()
        blocking = os.get_blocking(descriptor)
        os.set_blocking(descriptor, False)
        with contextlib.suppress(OSError):  # The queue is empty.
            while True:
                self._haproxy.hand_back(seat.socket.accept()[0])
        os.set_blocking(descriptor, blocking)

    def patrol(self, state: State, now: float) -> str | None:
        self._haproxy.patrol()
        fault, self._haproxy.fault = self._haproxy.fault, None
        return fault or super().patrol(state, now)

    def drains(self, state: State, now: float) -> tuple[frozenset[SlotId], frozenset[SlotId]]:
        """A worker has drained when it has answered all that it was sent. In a stop, the queue must be empty too."""
        draining = state.ids(Phase.DRAINING)
        if not draining:
            return frozenset(), frozenset()
        traffic = self._haproxy.traffic()
        drained = {key for key in draining if not traffic.active.get(key)}
        if state.stopping and not self._has_finished(traffic, now):
            drained -= self._chosen
        return frozenset(drained), frozenset()

    def _has_finished(self, traffic: Traffic, now: float) -> bool:
        """In a stop, keep new clients out, and wait until those that are in have their answers."""
        if self._quiet_since is None:
            self._quiet_since = now
            self._haproxy.end_keep_alive()
            self._private.keep_new_clients_out()
        if traffic.queued or any(traffic.active.values()) or is_ready(self._private.public.fileno(), EVENT_READ):
            self._quiet_since = now
        return now >= self._quiet_since + SETTLE
