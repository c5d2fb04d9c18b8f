"""Read sockets, probes and messages into one Observation a worker. Nothing here decides what they mean."""

import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from cpulaunch.console import Console
from cpulaunch.core.supervision import POLL, UP, Phase, Slot, SlotId, State
from cpulaunch.jobs.settings import Settings
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.readiness import notify
from cpulaunch.serving.readiness.first_request import FirstRequest
from cpulaunch.serving.readiness.health import Health
from cpulaunch.serving.readiness.judge import SLOW_START, Observation
from cpulaunch.serving.sockets import probe
from cpulaunch.serving.sockets.addresses import Addresses, WorkerProcesses
from cpulaunch.serving.sockets.ports import Port, SingleWorkerPort
from cpulaunch.serving.sockets.probe import Probe
from cpulaunch.serving.sockets.shared_queue import SharedQueue

_SEARCH_INTERVAL = 0.1
_TIME_TO_ACCEPT = 0.5  # a question waits this long for a probe that it has caused


class _Port(NamedTuple):
    """One port of one worker."""

    endpoint: Endpoint
    probe: Probe
    waiting: Callable[[], int]
    connect: Callable[[], socket.socket]
    is_steered: bool = False  # the launcher holds it for several workers, and probes it unasked
    sockets: int = 1  # with more, `connect` may reach another worker


def _held_port(port: Port, key: SlotId) -> _Port | None:
    """Describe a worker's socket on a port that the launcher holds, unless it is the worker's alone and only bound."""
    lent, is_shared = port.sockets[key], not isinstance(port, SingleWorkerPort)
    if not (is_shared or lent.listens):
        return None
    return _Port(port.endpoint, lent.probe, lent.waiting, partial(port.connect, lent), is_shared)


class _Watched:
    """What has been seen of one worker."""

    def __init__(self, told_port: int | None) -> None:
        self.told_port = told_port
        self.own_ports: list[_Port] = []
        self.own_probes: dict[Endpoint, Probe] = defaultdict(Probe)
        self.health: Health | None = None
        self.request: FirstRequest | None = None
        self.notify: notify.NotifySocket | None = None
        self.queue: tuple[int, set[int]] | None = (
            None  # its length and the worker's sockets, at the last periodic check
        )
        self.advanced_at, self.stuck_since = -inf, inf

    @property
    def checks(self) -> list[Health | FirstRequest]:
        return [check for check in (self.health, self.request) if check]


class Observer:
    """Watches each worker on the ports that the launcher holds for it, or if the launch has none such, on its own.

    An empty connection may upset a program that is no server. So a port that the launcher was not told of, and does
    not steer, is probed only once something `is_asked` who serves.
    """

    def __init__(
        self, settings: Settings, addresses: Addresses, loop: Loop, console: Console, descendants: WorkerProcesses
    ) -> None:
        self._settings = settings
        self._addresses = addresses
        self._loop = loop
        self._console = console
        self._descendants = descendants
        self._watched: dict[SlotId, _Watched] = {}
        self._ports_by_rank: dict[int, int] = {}  # of the last worker that has served there
        self._shared_by_workers: set[Endpoint] = set()
        self._next_search = 0.0
        self.is_asked = False

    def admit(self, key: SlotId, told_port: int | None, secrets: Sequence[str] = ()) -> dict[str, str]:
        """Begin to watch a slot's next worker, and return its variables. Its answers are kept without `secrets`."""
        watched, serving = _Watched(told_port), self._settings.serving
        self._watched[key] = watched
        if serving.health:
            watched.health = Health(self._loop, serving, partial(self._is_in_worker, key))
        if serving.request:
            is_in_worker, sockets = partial(self._is_in_worker, key), partial(self._sockets_now, key)
            watched.request = FirstRequest(self._loop, serving.request, secrets, is_in_worker, sockets)
        if not serving.notify:
            return {}
        watched.notify = notify.NotifySocket(self._loop, partial(self._is_in_worker, key))
        return {notify.VARIABLE: watched.notify.address}

    def _is_in_worker(self, key: SlotId, pid: int) -> bool:
        return self._descendants.refresh().get(pid) == key

    def connectors(self) -> dict[SlotId, Callable[[], socket.socket]]:
        """Return how to connect to each worker that can be reached alone, on the port that shows it to serve."""
        self._find_own_ports(set(self._watched))
        connectors = {}
        for key, watched in self._watched.items():
            ports = [port for port in self._ports(key) if port.probe.accepted or not port.is_steered]
            ports = [port for port in ports if self._reaches_one_worker(port.endpoint)]
            if ports:
                healthy = watched.health and watched.health.endpoint
                connectors[key] = min(ports, key=lambda port: (port.endpoint != healthy, port.endpoint)).connect
        return connectors

    def _reaches_one_worker(self, endpoint: Endpoint) -> bool:
        is_one_queue = isinstance(self._addresses.for_clients.get(endpoint), SharedQueue)
        return not (is_one_queue or endpoint in self._shared_by_workers)

    def forget(self, key: SlotId) -> None:
        if watched := self._watched.pop(key, None):
            for lent in self._addresses.lasting_sockets_of(key):
                lent.own_waiting = (not lent.probe.accepted) + sum(check.unanswered for check in watched.checks)
            for part in filter(None, (*watched.checks, watched.notify, *watched.own_probes.values())):
                part.close()

    def postpone(self, seconds: float) -> None:
        """Move every time limit on by the seconds for which the launch was suspended."""
        for watched in self._watched.values():
            watched.stuck_since += seconds
            if watched.health and watched.health.healthy_at is not None:
                watched.health.healthy_at += seconds

    def health_of(self, key: SlotId) -> Health | None:
        return self._watched[key].health if key in self._watched else None

    def request_of(self, key: SlotId) -> FirstRequest | None:
        return self._watched[key].request if key in self._watched else None

    def accepting(self, key: SlotId) -> list[Endpoint]:
        return [port.endpoint for port in self._ports(key) if port.probe.accepted]

    def observation(self, key: SlotId, slot: Slot) -> Observation:
        watched, ports = self._watched.get(key) or _Watched(None), self._ports(key)
        accepting, health = sum(port.probe.accepted for port in ports), watched.health
        earlier = self._ports_by_rank.get(slot.rank, 0)
        if slot.late and not earlier:
            earlier = min(self._ports_by_rank.values(), default=0)
        is_to_come = bool(earlier or self._settings.serving.names_a_port or self._addresses.shares_a_port)
        is_asked_alone = health and health.endpoint and self._reaches_one_worker(health.endpoint)
        request = watched.request
        return Observation(
            ports=max(len(ports) if self._addresses.for_clients else accepting, is_to_come),
            accepting=accepting,
            earlier_ports=earlier,
            notified=bool(watched.notify and watched.notify.is_ready),
            healthy=bool(health and health.is_healthy),
            healthy_at=health.healthy_at if health and is_asked_alone else None,
            advanced_at=watched.advanced_at,
            stuck_since=watched.stuck_since,
            answers=tuple(request.answers.get(port.endpoint) for port in ports) if request else (),
            answered_at=request.answered_at if request else None,
        )

    def _ports(self, key: SlotId) -> list[_Port]:
        if not self._addresses.for_clients:
            return self._watched[key].own_ports if key in self._watched else []
        held = (_held_port(port, key) for port in self._addresses.client_ports_of(key))
        return [port for port in held if port]

    def look(self, state: State, now: float, *, afresh: bool = False) -> None:
        """Go on with the probes and checks that are due. `afresh` also looks for new ports of workers that serve."""
        up = {key: self._watched[key] for key in state.ids(*UP) & self._watched.keys()}
        checks = {key: due for key, one in up.items() if (due := [at for at in one.checks if now >= at.next_check])}
        probed = set(up) if self.is_asked and afresh else set()
        if self.is_asked and now >= self._next_search:
            self._next_search = now + _SEARCH_INTERVAL
            probed |= {key for key in up if key not in state.serving or self._awaits_a_probe(key, now)}
        self._find_own_ports(probed | checks.keys())
        self._probe_steered_ports(now)
        for key in probed | checks.keys():
            for port in self._ports(key):
                if port.sockets > 1 and not port.probe.accepted:
                    port.probe.look(port.waiting(), partial(probe.connect_to_each, port.endpoint, port.sockets), now)
                elif key in probed and not (port.is_steered or port.probe.accepted):
                    port.probe.look(port.waiting(), port.connect, now)
        for key, due in checks.items():
            ports = [
                port for port in self._ports(key) if port.probe.accepted or not (port.is_steered or port.sockets > 1)
            ]
            connectors = {port.endpoint: port.connect for port in ports}
            for check in due:
                if isinstance(check, Health):
                    check.ask(connectors, now)
                else:
                    check.ask(connectors, {one for one in connectors if not self._reaches_one_worker(one)}, now)

    def _probe_steered_ports(self, now: float) -> None:
        for port in self._addresses.lasting_ports:
            if self._settings.policy.ready_timeout:
                port.probe_workers(self._sockets_now, now)
                self._addresses.anyone_accepted |= any(lent.probe.accepted for lent in port.sockets.values())
            else:
                for lent in port.sockets.values():
                    lent.probe.accepted = lent.is_lent

    def _sockets_now(self, key: SlotId) -> set[int]:
        self._descendants.refresh()
        return self._addresses.inodes_of(key)

    def _find_own_ports(self, keys: set[SlotId]) -> None:
        if not keys or self._addresses.for_clients:
            return
        found = self._addresses.own_ports(keys)
        for key in keys:
            watched = self._watched[key]
            own = [one for one in found.get(key, ()) if watched.told_port in (None, one.endpoint.port)]
            watched.own_ports = [
                _Port(at, watched.own_probes[at], partial(int, waiting), partial(probe.connect, at), sockets=sockets)
                for at, waiting, sockets in own
            ]
            for endpoint in {one.endpoint for one in own if one.sockets > 1} - self._shared_by_workers:
                self._shared_by_workers.add(endpoint)
                if watched.health:
                    message = f"the workers share {endpoint} by themselves, so --health cannot check each one"
                    self._console.warn(
                        f"{message} and will not notice one that hangs; --base-port gives each its own port"
                    )

    def _awaits_a_probe(self, key: SlotId, now: float) -> bool:
        probes = [port.probe for port in self._ports(key) if not port.is_steered]
        return any(not one.accepted and one.began <= now < one.began + _TIME_TO_ACCEPT for one in probes)

    def awaits_a_probe(self, now: float) -> bool:
        return any(self._awaits_a_probe(key, now) for key in self._watched)

    def remember_ports(self, state: State) -> None:
        """Note how many ports each rank has, since a successor must open as many."""
        for key in state.ids(Phase.RUNNING):
            if count := len(self._ports(key) if self._addresses.for_clients else self.accepting(key)):
                self._ports_by_rank[state.slots[key].rank] = count

    def next_look(self, state: State, now: float) -> float:
        """Return when to look again. A slow starter on no shared port is left to the periodic check."""
        checks = [one.next_check for key in state.ids(*UP) & self._watched.keys() for one in self._watched[key].checks]
        is_loading = any(now < state.slots[key].spawned + SLOW_START for key in state.ids(*UP) - state.serving)
        is_unsure = any(one.awaits_probe for port in self._addresses.lasting_ports for one in port.sockets.values())
        is_due = is_unsure or (self.is_asked and (is_loading or self.awaits_a_probe(now)))
        return min([*checks, now + POLL if is_due else inf])

    def periodic_check(self, state: State, now: float) -> None:
        """Note who advances: it sends on a connection, its queue gets shorter, or it has accepted from that queue."""
        running = {key: self._watched[key] for key in state.ids(Phase.RUNNING) & self._watched.keys()}
        open_checks = {key: one.health.unanswered for key, one in running.items() if one.health}
        self._find_own_ports({key for key, count in open_checks.items() if count})
        for key, watched in running.items():
            ports = self._ports(key)
            if open_checks.get(key):
                held = self._addresses.connections_of([key], {port.endpoint.port for port in ports})[key]
                answers = (now - one.last_sent for one in held.connections if one.has_sent)
                watched.advanced_at = max([watched.advanced_at, *answers])
            for one in (
                *(lent.probe for lent in self._addresses.lasting_sockets_of(key)),
                *watched.own_probes.values(),
            ):
                if one.accepted:
                    one.close()  # Only now, so that a server which answers it meets no closed connection.
            counted = [port for port in ports if (port.is_steered and port.probe.accepted) or open_checks.get(key)]
            waiting = sum(port.waiting() for port in counted) - open_checks.get(key, 0)
            before, watched.queue = watched.queue, None
            if waiting <= 0:
                watched.stuck_since = inf
                continue
            sockets = self._addresses.inodes_of(key)
            watched.queue = waiting, sockets
            if before and (waiting < before[0] or sockets - before[1]):
                watched.advanced_at = watched.stuck_since = now
            watched.stuck_since = min(watched.stuck_since, now)
