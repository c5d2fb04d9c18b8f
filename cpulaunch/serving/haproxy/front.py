"""HAProxy as the front: it has the address of `--listen`, and each worker a loopback port to itself."""

import contextlib
import os
from collections.abc import Mapping

from cpulaunch.console import Console
from cpulaunch.core.model import Address
from cpulaunch.core.supervision import SETTLE, UP, Phase, SlotId, State, Traffic
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.loop import Loop
from cpulaunch.serving import client_affinity, draining
from cpulaunch.serving.haproxy import private_ports
from cpulaunch.serving.haproxy.controller import Haproxy
from cpulaunch.serving.readiness import judge
from cpulaunch.serving.sockets.addresses import Addresses
from cpulaunch.serving.sockets.named import open_named
from cpulaunch.serving.sockets.ports import PrivatePort
from cpulaunch.serving.sockets.steered_port import SteeredPort
from cpulaunch.serving.sockets.worker_socket import WorkerSocket

_HAPROXY: SlotId = 0  # HAProxy takes the socket of slot 0, which is made with the port


class HaproxyFront:
    """Keeps requests in HAProxy's one queue until a worker has a free place for them."""

    def __init__(self, prepared: Prepared, addresses: Addresses, loop: Loop, console: Console) -> None:
        self._addresses = addresses
        self._console = console
        self._public = open_named(prepared, console.warn)[0]
        if isinstance(self._public, SteeredPort):
            self._public.steer({_HAPROXY})
        self.endpoint: Endpoint | None = self._public.endpoint
        self._serving = prepared.settings.serving
        self._chosen: dict[SlotId, Address] = {}  # the workers that get requests
        self._by_rank: list[SlotId] = []
        self._private_ports: dict[SlotId, int] = {}
        self._found: dict[SlotId, Address] = {}  # where each worker has bound its private port
        self._quiet_since: float | None = None  # in a stop
        self._haproxy = Haproxy(prepared, self._public.sockets[_HAPROXY].socket, loop, console)
        self._haproxy.start()

    def private_port(self, key: SlotId) -> int:
        """Choose the port that a worker is to bind by itself, for `{port}`."""
        self.ended(key)
        self._private_ports[key] = private_ports.choose(self._private_ports.values())
        return self._private_ports[key]

    def ended(self, key: SlotId) -> None:
        """Forget the private port of a worker that has ended."""
        if self._private_ports.pop(key, None):
            self._found.pop(key, None)
            self._haproxy.retire(key)

    def _reachable(self, state: State, verdicts: Mapping[SlotId, judge.Verdict]) -> dict[SlotId, Address]:
        """Return where the workers accept connections. One that was told `localhost` may have taken ::1."""
        up = (state.ids(*UP) & self._private_ports.keys()) - self._found.keys()
        new = [key for key in up if verdicts[key].state == "serving"]
        for key, ports in self._addresses.own_ports(new).items() if new else ():
            for own in reversed(ports):
                if own.endpoint.port == self._private_ports[key]:
                    self._found[key] = Address(*own.endpoint.nearby[1][:2])
        held = ((key, port) for port in self._addresses.for_clients.values() for key in port.sockets)
        return self._found | {
            key: Address(*port.endpoint.address) for key, port in held if port.sockets[key].probe.accepted
        }

    def socket_for(self, key: SlotId, wanted: Endpoint | None = None) -> WorkerSocket:
        for port in self._addresses.client_ports_of(key):
            if port.sockets[key].listens:
                return port.sockets[key]
            port.discard(key)  # Its worker has shut it down.
        port = PrivatePort(key)
        self._addresses.for_clients[port.endpoint] = port
        return port.sockets[key]

    def steer(self, state: State, verdicts: Mapping[SlotId, judge.Verdict]) -> None:
        reachable = self._reachable(state, verdicts)
        if state.stopping:  # They work off the queue together.
            chosen = self._chosen.keys() & state.ids(Phase.DRAINING) & reachable.keys()
        elif self._serving.balance == "clients":
            self._by_rank = client_affinity.worker_of_each_rank(
                state, {key: verdicts[key] for key in reachable.keys() & verdicts}
            )
            chosen = set(self._by_rank)
        else:
            chosen = judge.receivers({key: verdicts[key] for key in reachable.keys() & verdicts})
        self._chosen = {key: reachable[key] for key in chosen}
        self._haproxy.steer(self._chosen, self._by_rank)
        for port in self._addresses.for_metrics.values():
            if isinstance(port, SteeredPort):
                port.steer({key for key, one in port.sockets.items() if one.probe.accepted})
        for port in self._addresses.for_clients.values():
            for key in [key for key, one in port.sockets.items() if not one.is_lent]:
                self._haproxy.retire(key)
                self._hand_back(port.sockets[key])
        self._addresses.close_empty()

    def _hand_back(self, worker_socket: WorkerSocket) -> None:
        """Give HAProxy the connections that a worker never accepted. Any other may have them, whatever the method."""
        if not (worker_socket.listens and worker_socket.waiting()):
            return
        descriptor = worker_socket.socket.fileno()
        blocking = os.get_blocking(descriptor)
        os.set_blocking(descriptor, False)
        with contextlib.suppress(OSError):  # The queue is empty.
            while True:
                self._haproxy.hand_back(worker_socket.socket.accept()[0])
        os.set_blocking(descriptor, blocking)

    def drain(self, state: State, now: float) -> frozenset[SlotId]:
        """Return the workers that have answered all that they were sent. In a stop, the queue must be empty too."""
        is_known, traffic = self._haproxy.count(), self._haproxy.traffic
        done = {key for key in state.ids(Phase.DRAINING) if is_known and not traffic.active.get(key)}
        if state.stopping and self._haproxy.is_silent:
            done = set(state.ids(Phase.DRAINING))  # A stop does not wait for an HAProxy that hangs.
        elif state.stopping and not self._has_finished(traffic, now):
            done = done - self._chosen.keys() | self._overdue(state, traffic, now)
        return frozenset(done)

    def _overdue(self, state: State, traffic: Traffic, now: float) -> set[SlotId]:
        """In a stop with an empty queue, return the workers whose streams have been waited for long enough."""
        limit = state.policy.stop_wait
        late = {key for key in state.ids(Phase.DRAINING) if now >= state.slots[key].since + limit}
        ports = {address.port for address in self._chosen.values()}
        held = self._addresses.connections_of(() if traffic.queued else late, ports)
        drain = draining.Drain(lasted=limit, queue_empty_for=0.0, limit=limit, is_stop=True)
        return {key for key in held if draining.is_done(drain, held[key])}

    def unanswered(self, key: SlotId) -> int:
        return self._haproxy.traffic.active.get(key, 0)

    def _has_finished(self, traffic: Traffic, now: float) -> bool:
        """In a stop, let no new client in, and return whether those that are in have had their answers."""
        if self._quiet_since is None:
            self._quiet_since = now
            self._haproxy.end_keep_alive()
        if self._public.turn_clients_away() or traffic.queued or any(traffic.active.values()):
            self._quiet_since = now
        return self._haproxy.counted_at >= self._quiet_since + SETTLE

    def remove(self, key: SlotId) -> None:
        if not self._haproxy.is_busy:  # Until then it may still send requests there. The service asks again.
            for port in self._addresses.ports_of(key):
                port.discard(key)

    def traffic(self) -> Traffic:
        """Return the last count of requests, and ask for the next."""
        self._haproxy.count()
        return self._haproxy.traffic

    def on_native_bind(self, rank: int) -> str:
        return (
            f"worker {rank} binds port {self._public.endpoint.port} by itself, as granian and gRPC do, "
            "so HAProxy cannot stand in front of it; write {port} where its command has that number"
        )

    def adopt(self, prepared: Prepared) -> None:
        self._haproxy.adopt(prepared)

    def periodic_check(self) -> str | None:
        """Look after HAProxy, and return why the launch must fail, if it must."""
        self._haproxy.periodic_check()
        fault, self._haproxy.fault = self._haproxy.fault, None
        return fault

    def close(self) -> None:
        self._haproxy.turn_away_the_rest()
        self._haproxy.close()
        self._public.close()
