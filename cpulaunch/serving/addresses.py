"""The addresses that a launch holds: that of `--listen`, and those that its workers turn out to have in common."""

import socket
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cpulaunch.console import Console
from cpulaunch.core.model import Address
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import UsageError
from cpulaunch.hook import protocol
from cpulaunch.host import network
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import FREE_PORT_HINT, Endpoint, endpoint_at, endpoint_of, free_endpoints
from cpulaunch.serving.listener import Listener, Seat, copy_of, inode
from cpulaunch.serving.worker_processes import WorkerProcesses

_PATROLS_WHILE_ABANDONED = 2


class _Claim(NamedTuple):
    """An address that one worker alone has bound. The launcher only keeps a copy, in case a second wants it too."""

    key: SlotId
    socket: socket.socket


class Addresses:
    """Lends sockets to workers, and takes them back."""

    def __init__(self, prepared: Prepared, console: Console, descendants: WorkerProcesses) -> None:
        self._console = console
        self._descendants = descendants
        self._claims: dict[Endpoint, _Claim] = {}
        self._asked_for: dict[SlotId, list[Endpoint]] = defaultdict(list)
        self._named: list[Endpoint] = []
        self.listeners: dict[Endpoint, Listener] = {}
        self.listen = prepared.settings.serving.listen
        if self.listen:
            self._open(self.listen, prepared)

    def _open(self, listen: Address, prepared: Prepared) -> None:
        hint = FREE_PORT_HINT
        if prepared.has_outer_launcher:
            hint = "only one rank of an outer launcher can hold a port, so give each worker its own with --base-port"
        self._named = free_endpoints(listen, "--listen", hint)
        listener = Listener(self._named[0], self._console.warn)
        try:
            listener.seat_for(0)
        except OSError as error:
            raise UsageError(f"--listen: cannot use {listen}: {error.strerror}", hint) from None
        self.listeners[listener.endpoint] = listener

    @property
    def claimants(self) -> set[SlotId]:
        return {claim.key for claim in self._claims.values()}

    @property
    def seated(self) -> set[SlotId]:
        return {key for listener in self.listeners.values() for key in listener.seats}

    @property
    def holders(self) -> set[SlotId]:
        return self.claimants | self.seated

    @property
    def listen_is_held(self) -> bool:
        return bool(self._named)

    @property
    def anyone_accepted(self) -> bool:
        return any(listener.anyone_accepted for listener in self.listeners.values())

    @property
    def inodes(self) -> set[int]:
        return {number for listener in self.listeners.values() for number in listener.inodes}

    def count_held_by(self, key: SlotId) -> int:
        return len(self.seats_of(key)) + sum(claim.key == key for claim in self._claims.values())

    def own_endpoints(self, keys: Iterable[SlotId]) -> dict[SlotId, dict[Endpoint, int]]:
        """Return where these workers listen on sockets that are not shared, and how many connections wait there."""
        ours = self.inodes
        others = {number: one for number, one in network.listening_sockets().items() if number not in ours}
        found: dict[SlotId, dict[Endpoint, int]] = {}
        if others:
            self._descendants.refresh()
            for key in keys:
                held = set().union(*map(network.visible_sockets, self._descendants.pids_of(key)))
                for number in held & others.keys():
                    host, port, waiting = others[number]
                    found.setdefault(key, {})[endpoint_at(host, port)] = waiting
        return found

    def seats_of(self, key: SlotId) -> list[Seat]:
        return [listener.seats[key] for listener in self.listeners.values() if key in listener.seats]

    def listen_socket(self, key: SlotId) -> socket.socket | None:
        """Return the socket that `--listen` gives a slot's next worker."""
        if not self.listen:
            return None
        if not self._named:
            return socket.socket()  # The workers bind the port themselves, but their variables still name one.
        seat = self._named_seat(key, self._named[0])
        seat.taken = True
        return seat.socket.dup()

    def _named_seat(self, key: SlotId, endpoint: Endpoint) -> Seat:
        return self.listeners.setdefault(endpoint, Listener(endpoint, self._console.warn)).seat_for(key)

    def lend(self, key: SlotId, offered: socket.socket, request: protocol.Bind) -> socket.socket | None:
        """Return the socket for a worker that wants to bind `address`, or None if it should do so itself."""
        endpoint = endpoint_of(offered, tuple(request.address))
        try:
            return self._lend_named(key, endpoint) if self.listen else self._lend_common(key, offered, endpoint)
        except OSError as error:
            self._console.warn(f"cannot give a worker a socket on {endpoint} ({error.strerror}); try --base-port")
            return None

    def _lend_named(self, key: SlotId, wanted: Endpoint) -> socket.socket | None:
        """`--listen` decides the address. A worker that binds two, as for localhost, gets two if the name has them."""
        if not self._named:
            return None
        asked = self._asked_for[key]
        if wanted not in asked:
            asked.append(wanted)
        endpoint = self._named[min(asked.index(wanted), len(self._named) - 1)]
        return _take(self._named_seat(key, endpoint))

    def _lend_common(self, key: SlotId, offered: socket.socket, endpoint: Endpoint) -> socket.socket | None:
        if endpoint in self.listeners:
            return _take(self.listeners[endpoint].seat_for(key, offered))
        if endpoint in self._claims:
            self.release_closed(self._claims[endpoint].key)
        first = self._claims.get(endpoint)
        if first is None:
            try:
                offered.bind(endpoint.address)
            except OSError:
                return None  # The worker's own attempt gets the same error, and reports it as it would alone.
            self._claims[endpoint] = _Claim(key, copy_of(offered))
            return offered
        if first.key == key:
            return None
        listener = Listener(endpoint, self._console.warn)
        listener.adopt(first.key, first.socket)
        seat = listener.seat_for(key, offered)
        del self._claims[endpoint]
        self.listeners[endpoint] = listener
        self._console.say(f"listening on {endpoint}, which the workers share", "listening")
        return _take(seat)

    def vacate(self, key: SlotId) -> None:
        """A worker has ended. Its seats stay for a successor, and what it held alone closes with it."""
        self._asked_for.pop(key, None)
        for seat in self.seats_of(key):
            seat.vacate()
        for endpoint, claim in list(self._claims.items()):
            if claim.key == key:
                self._claims.pop(endpoint).socket.close()

    def release_closed(self, key: SlotId) -> None:
        """Close the launcher's copy of what a worker held alone and has closed, and steer away from such a seat."""
        for endpoint, claim in list(self._claims.items()):
            if claim.key == key and not self._holds(key, claim.socket):
                self._claims.pop(endpoint).socket.close()
        for seat in self.seats_of(key):
            if seat.accepts and not self._holds(key, seat.socket):
                seat.vacate()
                seat.abandoned = 1

    def discard_abandoned(self, key: SlotId) -> None:
        """Close a seat whose worker lives on without it. The worker may be ending, so that waits for a while."""
        for listener in self.listeners.values():
            seat = listener.seats.get(key)
            if seat and (seat.abandoned > _PATROLS_WHILE_ABANDONED or not seat.listens):
                listener.discard(key)
            elif seat and seat.abandoned:
                seat.abandoned += 1

    def _holds(self, key: SlotId, lent: socket.socket) -> bool:
        if network.may_hold(self._descendants.pids_of(key), inode(lent)):
            return True
        self._descendants.refresh()  # It may be in a process that has only just started.
        return network.may_hold(self._descendants.pids_of(key), inode(lent))

    def close_empty(self, stopping: bool) -> None:
        """Refuse connections where no worker is left or expected."""
        for endpoint, listener in list(self.listeners.items()):
            if not listener.seats and (stopping or endpoint not in self._named[:1]):
                self.listeners.pop(endpoint).close()

    def step_aside(self) -> None:
        """Leave the port of `--listen` to workers that bind it by themselves."""
        for listener in self.listeners.values():
            listener.close()
        self.listeners.clear()
        self._named.clear()


def _take(seat: Seat) -> socket.socket:
    seat.taken = True
    seat.abandoned = 0
    return seat.socket
