"""A TCP port that workers share, on which the launcher tells the kernel who gets each new connection."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet

from cpulaunch.core.supervision import SlotId
from cpulaunch.linux import reuseport
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.linux.libc import Instruction
from cpulaunch.serving.sockets import probe
from cpulaunch.serving.sockets.ports import Port, SingleWorkerPort, refuse_new_clients, stop_listening
from cpulaunch.serving.sockets.worker_socket import BACKLOG, WorkerSocket, copy_of, inode_of


def bind_first(member: socket.socket, endpoint: Endpoint) -> None:
    """Bind an address that nobody has, so that others can join later. gVisor heeds SO_REUSEPORT only before a bind."""
    if reuseport.fault():
        with socket.create_server(endpoint.address, family=endpoint.family):  # It fails if the address is taken.
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    member.bind(endpoint.address)


class SteeredPort(Port):
    """An SO_REUSEPORT group with a socket for each slot, and one more whose queue is always full.

    The kernel drops a connection attempt that is steered to the full socket, and the client tries again a second or
    more later. So while nobody serves, a client can wait without being tied to any worker.
    """

    def __init__(self, endpoint: Endpoint, warn: Callable[[str], None]) -> None:
        super().__init__(endpoint)
        self._warn = warn
        self._group: list[socket.socket] = []  # in the kernel's order
        self._full_socket: socket.socket | None = None
        self._targets: AbstractSet[SlotId] = frozenset()
        self._preferred: AbstractSet[SlotId] = frozenset()
        self._by_rank: Sequence[SlotId] = ()  # under --balance clients
        self._attached: list[Instruction] = []
        self._can_steer = True

    @classmethod
    def grown_from(cls, single: SingleWorkerPort, warn: Callable[[str], None]) -> "SteeredPort":
        """Begin the group with the socket that its first worker already has."""
        port, first = cls(single.endpoint, warn), single.sockets[single.owner]
        first.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if not first.listens:
            first.socket.listen(BACKLOG)
        port.sockets[single.owner], port._group = first, [first.socket]
        return port

    @property
    def inodes(self) -> set[int]:
        return set(map(inode_of, self._group))

    def socket_for(self, key: SlotId, offered: socket.socket | None = None) -> WorkerSocket:
        """Return a slot's socket. A new one is a copy of `offered`, to keep the options that the worker has set."""
        if key in self.sockets and not self.sockets[key].listens:
            self.discard(key)
        if key not in self.sockets:
            self.sockets[key] = WorkerSocket(self._join(copy_of(offered) if offered else self._new_socket(), BACKLOG))
            if self._full_socket:
                self.steer(self._targets)
            else:
                self._open_full_socket()
        return self.sockets[key]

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

    def _open_full_socket(self) -> None:
        """Add that socket, and steer clients away until our own connection has filled it: theirs would be lost."""
        targets = self._targets
        if self._can_steer and (fault := reuseport.fault()):
            self._give_up_steering(fault)
        self.steer(targets or self.sockets.keys())
        if self._can_steer:
            self._full_socket = self._join(self._new_socket(), backlog=0)
            try:
                self._connect_to(self._full_socket).close()  # A queue of length 0 is full with one connection.
            except OSError as error:
                self._give_up_steering(error.strerror or str(error))
        self.steer(targets)

    def _stop_steering(self) -> None:
        if self._attached and self._group:
            with contextlib.suppress(OSError):  # Then no program could be attached earlier either.
                reuseport.attach(self._group[0], reuseport.among(set()))
        if self._full_socket:
            self._leave(self._full_socket)
        self._full_socket, self._can_steer = None, False

    def _give_up_steering(self, cause: str) -> None:
        self._stop_steering()
        self._warn(
            f"cannot steer the connections to {self.endpoint} ({cause}), so some will wait for a "
            "worker that is loading, and a stop can lose some; --base-port behind a proxy avoids that"
        )

    def _leave(self, member: socket.socket) -> None:
        """Take a socket out of the group, and move the last one to its position, as the kernel does."""
        stop_listening(member)
        position, last = self._group.index(member), self._group.pop()
        if last is not member:
            self._group[position] = last

    def discard(self, key: SlotId) -> None:
        worker_socket = self.sockets.pop(key)
        worker_socket.probe.close()
        self._leave(worker_socket.socket)
        self.steer(self._targets)

    def close(self) -> None:
        """Leave the port to whoever else listens on it."""
        self._stop_steering()
        super().close()

    def steer_clients(self, by_rank: Sequence[SlotId]) -> None:
        """From the next `steer` on, send each client address to one of these, as long as all are targets."""
        self._by_rank = by_rank

    def turn_clients_away(self) -> bool:
        is_queued = super().turn_clients_away()
        if self._full_socket:
            refuse_new_clients(self._full_socket)
        self.steer(set())
        return is_queued

    def steer(self, keys: AbstractSet[SlotId]) -> None:
        """Send new connections to these slots, or with none, to the full socket."""
        self._targets = keys
        if not (self._can_steer and self._group):
            return
        program = self._program(keys & self._preferred & self.sockets.keys() or keys)
        if program != self._attached:
            try:
                reuseport.attach(self._group[0], program)
                self._attached = program
            except OSError as error:
                self._give_up_steering(error.strerror or str(error))

    def _program(self, keys: AbstractSet[SlotId]) -> list[Instruction]:
        if self._by_rank and set(self._by_rank) <= keys & self.sockets.keys():
            return reuseport.by_client([self._group.index(self.sockets[key].socket) for key in self._by_rank])
        chosen: set[object] = {self.sockets[key].socket for key in keys if key in self.sockets} or {self._full_socket}
        return reuseport.among({position for position, member in enumerate(self._group) if member in chosen})

    def target_sockets(self) -> dict[SlotId, WorkerSocket]:
        """Return the sockets among which `prefer` can choose: none, where the kernel cannot be steered."""
        return {key: self.sockets[key] for key in self._targets if key in self.sockets and self._full_socket}

    def prefer(self, keys: AbstractSet[SlotId]) -> None:
        """Narrow the targets to these. With none, all get an even share."""
        if keys != self._preferred:
            self._preferred = keys
            self.steer(self._targets)

    def even_spread(self) -> tuple[socket.socket, list[Instruction]]:
        """Return a member of the group, and the program that prefers no target."""
        return self._full_socket or self._group[0], self._program(self._targets)

    def steer_anew(self) -> None:
        """Attach the program again, after another process has replaced it."""
        self._attached = []
        self.steer(self._targets)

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

    def _connect_for_probe(self, worker_socket: WorkerSocket) -> socket.socket:
        if self._can_steer:
            return self.connect(worker_socket)
        return probe.connect_to_each(self.endpoint, len(self._group), worker_socket.waiting)

    def connect(self, worker_socket: WorkerSocket) -> socket.socket:
        if worker_socket.is_full or not self._can_steer:
            return super().connect(worker_socket)
        announced = worker_socket.announces
        worker_socket.announce(False)  # A health check is no load.
        try:
            return self._connect_to(worker_socket.socket)
        finally:
            worker_socket.announce(announced)
