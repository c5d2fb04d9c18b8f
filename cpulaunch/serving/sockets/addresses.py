"""The listening sockets that a launch holds for its workers, and those that workers have by themselves."""

import socket
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cpulaunch.console import Console
from cpulaunch.core.supervision import Connection, SlotId
from cpulaunch.host import network
from cpulaunch.linux.endpoints import Endpoint, endpoint_at

if TYPE_CHECKING:
    from cpulaunch.serving.sockets.listener import Listener, Seat

_PATROLS_WHILE_ABANDONED = 2


class WorkerProcesses(Protocol):
    """Each worker's process and its descendants."""

    def pids_of(self, key: SlotId) -> list[int]:
        """List a worker's processes as of the last refresh, oldest first."""

    def refresh(self) -> Mapping[int, SlotId]:
        """Look again, and return the slot of each process."""


class OwnPort(NamedTuple):
    """A listening socket of a worker's that the launcher does not hold."""

    endpoint: Endpoint
    waiting: int
    sockets: int  # on that address, which SO_REUSEPORT lets several share


class Addresses:
    """Lends sockets to workers, and takes them back."""

    def __init__(self, console: Console, descendants: WorkerProcesses) -> None:
        self._console = console
        self.descendants = descendants
        self.listeners: dict[Endpoint, Listener] = {}
        self.anyone_accepted = False
        self.not_for_clients: set[int] = set()  # the inodes on which the launcher scrapes workers
        self._sees_connections = True

    @property
    def holds_a_port(self) -> bool:
        return any(not listener.is_for_metrics for listener in self.listeners.values())

    @property
    def shares_a_port(self) -> bool:
        return any(not (listener.is_for_metrics or listener.is_claim) for listener in self.listeners.values())

    def places_of(self, key: SlotId) -> "list[tuple[Listener, Seat]]":
        return [(listener, listener.seats[key]) for listener in self.listeners.values() if key in listener.seats]

    def seats_of(self, key: SlotId) -> "list[Seat]":
        """Return the sockets that outlive a slot's worker."""
        return [seat for listener, seat in self.places_of(key) if not listener.is_claim]

    def own_ports(self, keys: Iterable[SlotId]) -> dict[SlotId, list[OwnPort]]:
        ours = {number for listener in self.listeners.values() for number in listener.inodes} | self.not_for_clients
        others = {number: one for number, one in network.listening_sockets().items() if number not in ours}
        sockets_at = Counter((one.host, one.port) for one in others.values())
        found: dict[SlotId, list[OwnPort]] = {}
        if others:
            self.descendants.refresh()
            for key in keys:
                for host, port, waiting in sorted(others[number] for number in self.sockets_of(key) & others.keys()):
                    own = OwnPort(endpoint_at(host, port), waiting, sockets_at[host, port])
                    found.setdefault(key, []).append(own)
        return found

    def connections_of(self, keys: Collection[SlotId], ports: Collection[int]) -> dict[SlotId, list[Connection]]:
        """Return the connections that these workers have accepted on those ports."""
        found: dict[int, Connection] = {}
        if keys and ports and self._sees_connections:
            from cpulaunch.linux.connections import established  # A launch with no server never needs it.

            try:
                found = dict(established(ports))
            except OSError as error:
                self._sees_connections = False
                message = f"cannot see which requests are under way here ({error.strerror})"
                self._console.warn(f"{message}, so a server must finish its own after TERM")
        if found:
            self.descendants.refresh()
        return {key: [found[number] for number in self.sockets_of(key) & found.keys()] for key in keys}

    def sockets_of(self, key: SlotId) -> set[int]:
        return set().union(*(network.sockets_and_descriptors(pid)[0] for pid in self.descendants.pids_of(key)))

    def share(self, key: SlotId, offered: socket.socket, endpoint: Endpoint, is_for_metrics: bool) -> "Seat | None":
        """The first worker to bind an address keeps its own socket. With a second, each gets one of the launcher's."""
        from cpulaunch.serving.sockets.listener import (  # A launch with no server starts sooner without it.
            Listener,
            bind_first,
        )

        if endpoint in self.listeners and self.listeners[endpoint].is_claim:
            self.release_closed(*self.listeners[endpoint].seats)
        listener = self.listeners.get(endpoint)
        if listener is None:
            try:
                bind_first(offered, endpoint)
            except OSError:
                return None  # The worker's own attempt gets the same error, and reports it as it would alone.
            listener = self.listeners[endpoint] = Listener.around(key, offered, endpoint, self._console.warn)
            listener.is_claim, listener.is_for_metrics = True, is_for_metrics
            return listener.seats[key]
        if not listener.is_claim:
            return listener.seat_for(key, offered)
        if key in listener.seats:
            return None
        listener.open_to_others()
        seat = listener.seat_for(key, offered)
        self._console.say(f"listening on {endpoint}, which the workers share", "listening")
        return seat

    def share_unix(self, key: SlotId, offered: socket.socket, path: str) -> "Seat | None":
        """Lend the socket at `path`. The first worker finds none, and then offers the one that it has bound."""
        from cpulaunch.serving.sockets.listener import (  # A launch with no server starts sooner without them.
            BACKLOG,
            copy_of,
        )
        from cpulaunch.serving.sockets.shared_queue import OneQueue

        endpoint = Endpoint(socket.AF_UNIX, (path, 0), v6_only=False)
        if endpoint not in self.listeners and offered.getsockname():
            offered.listen(BACKLOG)
            self.listeners[endpoint] = OneQueue(copy_of(offered), self._console.warn, path)
            self._console.say(f"listening on {endpoint}, which the workers share", "listening")
        return self.listeners[endpoint].seat_for(key) if endpoint in self.listeners else None

    def connect_to_own(self, key: SlotId, address: tuple[str, int]) -> socket.socket | None:
        for listener, seat in self.places_of(key):
            if not (listener.is_claim or listener.has_one_queue) and listener.endpoint.nearby[1][:2] == address:
                return listener.connect(seat)
        return None

    def vacate(self, key: SlotId) -> None:
        """A worker has ended. Its seats stay for a successor, and what it held alone closes with it."""
        for listener, seat in self.places_of(key):
            self._vacate(listener, seat)

    def _vacate(self, listener: "Listener", seat: "Seat") -> None:
        seat.vacate()
        if listener.is_claim:
            del self.listeners[listener.endpoint]
            seat.socket.close()

    def release_closed(self, key: SlotId) -> None:
        """Close the launcher's copy of what a worker held alone and has closed, and steer away from such a seat."""
        for listener, seat in self.places_of(key):
            if (listener.is_claim or seat.probe.accepted) and not self.holds(key, seat.inode):
                self._vacate(listener, seat)
                seat.abandoned = 1

    def discard_abandoned(self, key: SlotId) -> None:
        """Close a seat whose worker lives on without it. The worker may be ending, so that waits for a while."""
        for listener, seat in self.places_of(key):
            if seat.abandoned > _PATROLS_WHILE_ABANDONED or not (seat.listens or listener.is_claim):
                listener.discard(key)
            elif seat.abandoned:
                seat.abandoned += 1

    def holds(self, key: SlotId, inode: int) -> bool:
        if network.may_hold(self.descendants.pids_of(key), inode):
            return True
        self.descendants.refresh()  # It may be in a process that has only just started.
        return network.may_hold(self.descendants.pids_of(key), inode)

    def close_empty(self, kept: Iterable[Endpoint] = ()) -> None:
        """Refuse connections where no worker is left or expected."""
        for endpoint in [endpoint for endpoint, listener in self.listeners.items() if not listener.seats]:
            if endpoint not in kept:
                self.listeners.pop(endpoint).close()
