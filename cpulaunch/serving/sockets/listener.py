"""One address, a listening socket for each worker behind it, and the steering of new connections among them.

The launcher keeps each socket open across a restart, so that the successor serves what waits in it.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from functools import partial

from cpulaunch.core.supervision import SlotId
from cpulaunch.linux import arrivals, reuseport
from cpulaunch.linux.endpoints import Endpoint, endpoint_at
from cpulaunch.linux.libc import Instruction
from cpulaunch.linux.loop import EVENT_READ, is_ready
from cpulaunch.serving.sockets import probe

_QUEUE = struct.Struct("24xII")  # on a listener, tcp_info has the accept queue's length and limit here
BACKLOG = 65535  # the kernel caps it at net.core.somaxconn


def copy_of(original: socket.socket) -> socket.socket:
    """Unlike `dup`, leave alone whether the socket blocks, which all its copies have in common."""
    return socket.socket(fileno=os.dup(original.fileno()))


def _inode(member: socket.socket) -> int:
    return os.fstat(member.fileno()).st_ino


def bind_first(member: socket.socket, endpoint: Endpoint) -> None:
    """Bind an address that nobody has, so that others can join later. gVisor heeds SO_REUSEPORT only before a bind."""
    if reuseport.fault():
        with socket.create_server(endpoint.address, family=endpoint.family):  # It fails if the address is taken.
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    member.bind(endpoint.address)


class Seat:
    """One slot's socket, and what is known of the worker on it."""

    def __init__(self, listening: socket.socket) -> None:
        self.socket = listening
        self.inode = _inode(listening)
        self.taken = False  # the present worker has been given it
        self.probe = probe.Probe()
        self.proven = False  # some worker has served on it, so connections may wait here for its successor
        self.own_waiting = 0  # the launcher's own connections that the last worker has left in the queue
        self.abandoned = 0  # for how many patrols its worker has lived on without it
        self.busy_at = 0.0  # when a connection was last seen waiting, while it drains
        self.announces = False  # its new connections signal the launcher

    @property
    def listens(self) -> bool:
        """False once a worker has shut the socket down, which it does for every copy."""
        return bool(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

    def _queue(self) -> tuple[int, int]:
        try:
            return _QUEUE.unpack(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUE.size))
        except (OSError, struct.error):
            return 0, 0  # A sandbox may not tell.

    @property
    def queued(self) -> int:
        return self._queue()[0]

    def waiting(self) -> int:
        return self.queued or int(self.listens and is_ready(self.socket.fileno(), EVENT_READ))

    @property
    def is_full(self) -> bool:
        length, limit = self._queue()
        return length > limit

    def announce(self, wanted: bool) -> None:
        if wanted != self.announces:
            arrivals.announce(self.socket, wanted)
        self.announces = wanted

    def take(self) -> socket.socket:
        self.taken, self.abandoned = True, 0
        return self.socket

    def vacate(self) -> None:
        """Forget the present worker."""
        self.probe.close()
        self.probe, self.taken, self.abandoned = probe.Probe(), False, 0


class Listener:
    """An SO_REUSEPORT group: a seat for each slot, and a gate.

    The gate is a socket whose queue is always full. The kernel drops a connection attempt that is steered to it, and
    the client tries again a second or more later. So a client can wait without being tied to any worker.
    """

    def __init__(self, endpoint: Endpoint, warn: Callable[[str], None]) -> None:
        self.endpoint = endpoint
        self.seats: dict[SlotId, Seat] = {}
        self._warn = warn
        self._group: list[socket.socket] = []  # in the kernel's order
        self._gate: socket.socket | None = None
        self._targets: AbstractSet[SlotId] = frozenset()
        self._preferred: AbstractSet[SlotId] = frozenset()
        self._by_rank: Sequence[SlotId] = ()  # under --balance clients
        self._attached: list[Instruction] = []
        self._can_steer = True
        self.is_claim = False  # one worker alone has bound it, and the launcher keeps a copy in case a second does
        self.is_for_metrics = self.has_one_queue = False

    @classmethod
    def around(cls, key: SlotId, bound: socket.socket, endpoint: Endpoint, warn: Callable[[str], None]) -> "Listener":
        """Hold a copy of one slot's socket. There is nothing to steer, and no gate."""
        listener = cls(endpoint, warn)
        listener.seats[key] = seat = Seat(copy_of(bound))
        listener._group.append(seat.socket)
        listener._can_steer = False
        return listener

    @classmethod
    def private(cls, key: SlotId, warn: Callable[[str], None]) -> "Listener":
        """Open a free loopback port for one slot."""
        with socket.create_server(("127.0.0.1", 0), backlog=BACKLOG) as bound:
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return cls.around(key, bound, endpoint_at(*bound.getsockname()), warn)

    @property
    def inodes(self) -> set[int]:
        return {_inode(member) for member in self._group}

    def open_to_others(self) -> None:
        """Begin the group with the socket that its first worker already has."""
        (seat,) = self.seats.values()
        seat.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if not seat.listens:
            seat.socket.listen(BACKLOG)
        self.is_claim, self._can_steer = False, True

    def seat_for(self, key: SlotId, offered: socket.socket | None = None) -> Seat:
        """Return a slot's seat. A new one is made of the worker's `offered` socket, to keep the options set on that."""
        if key in self.seats and not self.seats[key].listens:
            self.discard(key)
        if key not in self.seats:
            self.seats[key] = Seat(self._join(copy_of(offered) if offered else self._new_socket(), BACKLOG))
            if self._gate:
                self.steer(self._targets)
            else:
                self._open_gate()
        return self.seats[key]

    def _new_socket(self) -> socket.socket:
        member = socket.socket(self.endpoint.family)
        member.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn relies on the listener for it
        if self.endpoint.family == socket.AF_INET6:
            member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, self.endpoint.v6_only)
        return member

    def _join(self, member: socket.socket, backlog: int) -> socket.socket:
        # A group has one owner, and under a launcher that is root the workers may have become another user.
        owner = os.fstat((self._group[0] if self._group else member).fileno()).st_uid
        if os.fstat(member.fileno()).st_uid != owner:
            os.fchown(member.fileno(), owner, -1)
        member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if self._group:
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            member.bind(self.endpoint.address)
        elif reuseport.fault():
            bind_first(member, self.endpoint)
        else:
            # Listen alone at first: with SO_REUSEPORT, two launches that start together would join one group.
            member.bind(self.endpoint.address)
            member.listen(backlog)
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            member.shutdown(socket.SHUT_RD)
        member.listen(backlog)
        self._group.append(member)
        return member

    def _open_gate(self) -> None:
        """Steer everyone else away until our own connection has filled the gate, since a client's would be lost."""
        targets = self._targets
        if self._can_steer and (fault := reuseport.fault()):
            self._give_up_steering(fault)
        self.steer(targets or self.seats.keys())
        if self._can_steer:
            self._gate = self._join(self._new_socket(), backlog=0)
            try:
                self._connect_to(self._gate).close()  # A queue of length 0 is full with one connection.
            except OSError as error:
                self._give_up_steering(error.strerror or str(error))
        self.steer(targets)

    def _give_up_steering(self, cause: str) -> None:
        self._can_steer = False
        if self._gate:
            self._leave(self._gate)
            self._gate = None
        if self._attached:
            with contextlib.suppress(OSError):  # The warning covers this too.
                reuseport.attach(self._group[0], reuseport.among(set()))
        self._warn(
            f"cannot steer the connections to {self.endpoint} ({cause}), so some will wait for a "
            "worker that is loading, and a stop can lose some; --base-port behind a proxy avoids that"
        )

    def _leave(self, member: socket.socket) -> None:
        with member, contextlib.suppress(OSError):  # It fails if the worker has done it already.
            member.shutdown(socket.SHUT_RD)  # Leaves the group now, even if another process holds a copy.
        position, last = self._group.index(member), self._group.pop()
        if last is not member:
            self._group[position] = last

    def discard(self, key: SlotId) -> None:
        seat = self.seats.pop(key)
        seat.probe.close()
        self._leave(seat.socket)
        self.steer(self._targets)

    def close(self) -> None:
        """Leave the port to whoever else listens on it."""
        if self._gate:
            reuseport.attach(self._gate, reuseport.among(set()))
            self._leave(self._gate)
        self._gate, self._can_steer = None, False
        for key in list(self.seats):
            self.discard(key)

    def steer_clients(self, by_rank: Sequence[SlotId]) -> None:
        """From the next `steer` on, send each client address to one of these, as long as all are targets."""
        self._by_rank = by_rank

    def turn_clients_away(self) -> bool:
        """Keep new clients at the gate, and return whether some are still queued."""
        self.steer(set())
        return any(seat.waiting() for seat in self.seats.values())

    def probe_seats(self, sockets_of: Callable[[SlotId], set[int]], now: float) -> None:
        """See which workers have begun to accept."""
        for seat in self.seats.values():
            if seat.taken and not seat.probe.accepted:
                seat.probe.look(seat.waiting(), partial(self._connect_for_probe, seat), now)

    def steer(self, keys: AbstractSet[SlotId]) -> None:
        """Send new connections to these slots, or with none, to the gate."""
        self._targets = keys
        if not (self._can_steer and self._group):
            return
        program = self._program(keys & self._preferred & self.seats.keys() or keys)
        if program != self._attached:
            try:
                reuseport.attach(self._group[0], program)
                self._attached = program
            except OSError as error:
                self._give_up_steering(error.strerror or str(error))

    def _program(self, keys: AbstractSet[SlotId]) -> list[Instruction]:
        if self._by_rank and set(self._by_rank) <= keys & self.seats.keys():
            return reuseport.by_client([self._group.index(self.seats[key].socket) for key in self._by_rank])
        chosen: set[object] = {self.seats[key].socket for key in keys if key in self.seats} or {self._gate}
        return reuseport.among({position for position, member in enumerate(self._group) if member in chosen})

    def target_seats(self) -> dict[SlotId, Seat]:
        """Return the seats that there is a choice among, which takes steering."""
        return {key: self.seats[key] for key in self._targets if key in self.seats and self._gate}

    def prefer(self, keys: AbstractSet[SlotId]) -> None:
        """Narrow the targets to these. With none, all get an even share."""
        if keys != self._preferred:
            self._preferred = keys
            self.steer(self._targets)

    def even_spread(self) -> tuple[socket.socket, list[Instruction]]:
        """Return a member of the group, and the program that prefers no target."""
        return self._gate or self._group[0], self._program(self._targets)

    def steer_anew(self) -> None:
        """Another process has replaced the program."""
        self._attached = []
        self.steer(self._targets)

    def announce_arrivals(self, wanted: bool) -> None:
        for seat in self.seats.values():
            seat.announce(wanted)

    def _connect_to(self, member: socket.socket) -> socket.socket:
        """Connect to one socket of the group."""
        family, address = self.endpoint.nearby
        client = socket.socket(family)
        try:
            client.bind((address[0], 0, *address[2:]))
            reuseport.attach(member, reuseport.except_for(client, self._group.index(member), self._attached))
            client.settimeout(probe.CONNECT_TIMEOUT)
            client.connect(address)
        except OSError:
            client.close()
            raise
        finally:
            reuseport.attach(member, self._attached)
        return client

    def _connect_for_probe(self, seat: Seat) -> socket.socket:
        return (
            self.connect(seat)
            if self._can_steer
            else probe.connect_to_each(self.endpoint, len(self._group), seat.waiting)
        )

    def connect(self, seat: Seat) -> socket.socket:
        """Return a connection to one seat's worker, or where a group cannot be steered, to any."""
        if seat.is_full:
            raise BlockingIOError(errno.EAGAIN, "the queue is full")
        announced = seat.announces
        seat.announce(False)  # A health check is no load.
        try:
            return self._connect_to(seat.socket) if self._can_steer else probe.connect(self.endpoint)
        finally:
            seat.announce(announced)
