"""The addresses that a launch holds: that of `--listen`, and those that its workers turn out to have in common."""

import socket
from collections import defaultdict
from typing import Any, NamedTuple

from cpulaunch.console import Console
from cpulaunch.core.model import Address
from cpulaunch.errors import UsageError
from cpulaunch.host import network
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux.endpoints import FREE_PORT_HINT, Endpoint, endpoint_of, free_endpoints
from cpulaunch.serving.listener import Listener, Seat, copy_of, inode
from cpulaunch.serving.worker_processes import WorkerProcesses


class _Claim(NamedTuple):
    """An address that one worker alone has bound. The launcher only keeps a copy, in case a second wants it too."""

    rank: int
    socket: socket.socket


class Addresses:
    """Lends sockets to workers, and takes them back."""

    def __init__(self, prepared: Prepared, console: Console, descendants: WorkerProcesses) -> None:
        self._console = console
        self._descendants = descendants
        self._claims: dict[Endpoint, _Claim] = {}
        self._asked_for: dict[int, list[Endpoint]] = defaultdict(list)
        self._named: list[Endpoint] = []
        self.listeners: dict[Endpoint, Listener] = {}
        self.listen = prepared.settings.serving.listen
        if self.listen:
            self._open(self.listen, prepared)

    def _open(self, listen: Address, prepared: Prepared) -> None:
        hint = FREE_PORT_HINT
        if prepared.has_outer_launcher:
            hint = "only one rank of an outer launcher can hold a port, so give each worker its own with --base-port"
        self._named = free_endpoints(listen, hint)
        listener = Listener(self._named[0], self._console.warn)
        try:
            listener.seat_for(min(prepared.started))
        except OSError as error:
            raise UsageError(f"--listen: cannot use {listen}: {error.strerror}", hint) from None
        self.listeners[listener.endpoint] = listener

    @property
    def claimants(self) -> set[int]:
        return {claim.rank for claim in self._claims.values()}

    @property
    def anyone_served(self) -> bool:
        return any(seat.proven for listener in self.listeners.values() for seat in listener.seats.values())

    def seats_of(self, rank: int) -> list[Seat]:
        return [listener.seats[rank] for listener in self.listeners.values() if rank in listener.seats]

    def listen_socket(self, rank: int) -> socket.socket | None:
        """Return the socket that `--listen` gives a rank's next worker."""
        if not self.listen:
            return None
        if not self._named:
            return socket.socket()  # The workers bind the port themselves, but their variables still name one.
        seat = self.listeners[self._named[0]].seat_for(rank)
        seat.taken = True
        return seat.socket.dup()

    def lend(self, rank: int, offered: socket.socket, address: tuple[Any, ...]) -> socket.socket | None:
        """Return the socket for a worker that wants to bind `address`, or None if it should do so itself."""
        endpoint = endpoint_of(offered, address)
        try:
            return self._lend_named(rank, endpoint) if self.listen else self._lend_common(rank, offered, endpoint)
        except OSError as error:
            self._console.warn(f"cannot give worker {rank} a socket on {endpoint} ({error.strerror}); try --base-port")
            return None

    def _lend_named(self, rank: int, wanted: Endpoint) -> socket.socket | None:
        """`--listen` decides the address. A worker that binds two, as for localhost, gets two if the name has them."""
        if not self._named:
            return None
        asked = self._asked_for[rank]
        if wanted not in asked:
            asked.append(wanted)
        endpoint = self._named[min(asked.index(wanted), len(self._named) - 1)]
        listener = self.listeners.setdefault(endpoint, Listener(endpoint, self._console.warn))
        return _take(listener.seat_for(rank))

    def _lend_common(self, rank: int, offered: socket.socket, endpoint: Endpoint) -> socket.socket | None:
        if endpoint in self.listeners:
            return _take(self.listeners[endpoint].seat_for(rank, offered))
        if endpoint in self._claims:
            self.release_closed(self._claims[endpoint].rank)
        first = self._claims.get(endpoint)
        if first is None:
            try:
                offered.bind(endpoint.address)
            except OSError:
                return None  # The worker's own attempt gets the same error, and reports it as it would alone.
            self._claims[endpoint] = _Claim(rank, copy_of(offered))
            return offered
        if first.rank == rank:
            return None
        listener = Listener(endpoint, self._console.warn)
        listener.adopt(first.rank, first.socket)
        seat = listener.seat_for(rank, offered)
        del self._claims[endpoint]
        self.listeners[endpoint] = listener
        self._console.say(f"listening on {endpoint}, which the workers share")
        return _take(seat)

    def vacate(self, rank: int) -> None:
        """A worker has ended. Its seats stay for a successor, and what it held alone closes with it."""
        self._asked_for.pop(rank, None)
        for seat in self.seats_of(rank):
            seat.vacate()
        for endpoint, claim in list(self._claims.items()):
            if claim.rank == rank:
                self._claims.pop(endpoint).socket.close()

    def release_closed(self, rank: int) -> None:
        """Close the launcher's copy of what a worker held alone and has closed."""
        for endpoint, claim in list(self._claims.items()):
            if claim.rank == rank and not self._holds(rank, claim.socket):
                self._claims.pop(endpoint).socket.close()

    def release_abandoned(self, rank: int) -> None:
        """Notice a seat whose worker lives on without it. It is kept for one more look, as the worker may be ending."""
        for listener in self.listeners.values():
            seat = listener.seats.get(rank)
            if seat is None or not (seat.accepts or seat.abandoned):
                continue
            if seat.abandoned or not seat.listens:
                listener.discard(rank)
            elif not self._holds(rank, seat.socket):
                seat.vacate()
                seat.abandoned = True

    def _holds(self, rank: int, lent: socket.socket) -> bool:
        if network.may_hold(self._descendants.pids_of(rank), inode(lent)):
            return True
        self._descendants.refresh()  # It may be in a process that has only just started.
        return network.may_hold(self._descendants.pids_of(rank), inode(lent))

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
    seat.taken, seat.abandoned = True, False
    return seat.socket
