"""What every kind of port does, and the two kinds that have only one worker.

steered_port.py and shared_queue.py have the kinds that workers share.
"""

import contextlib
import errno
import socket
from collections.abc import Callable
from functools import partial

from cpulaunch.core.supervision import SlotId
from cpulaunch.linux.endpoints import Endpoint, endpoint_at
from cpulaunch.serving.sockets import probe
from cpulaunch.serving.sockets.worker_socket import BACKLOG, WorkerSocket

SocketsOf = Callable[[SlotId], set[int]]  # returns the inodes of the sockets that a worker has open

_SO_BINDTOIFINDEX, _NO_DEVICE = 62, 2**31 - 1


def refuse_new_clients(listening: socket.socket) -> None:
    """Have the kernel refuse connections for good, by tying the socket to a network device that does not exist.

    Unlike a shutdown, this keeps the queue, and the worker's `accept` gets no error.
    """
    with contextlib.suppress(OSError):  # Before Linux 5.7 it takes a privilege. Clients then wait for the end.
        listening.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_DEVICE)


def stop_listening(member: socket.socket) -> None:
    """Close a socket, and free its address now even if another process holds a copy."""
    with member, contextlib.suppress(OSError):  # It fails if the worker has done it already.
        member.shutdown(socket.SHUT_RD)


class Port:
    """An address that the launcher holds, with a listening socket for each worker on it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.sockets: dict[SlotId, WorkerSocket] = {}

    @property
    def inodes(self) -> set[int]:
        return {one.inode for one in self.sockets.values()}

    def socket_for(self, key: SlotId, offered: socket.socket | None = None) -> WorkerSocket:
        """Return a slot's socket. A shared port makes one for a new slot, from `offered` if it can."""
        return self.sockets[key]

    def discard(self, key: SlotId) -> None:
        """Close a slot's socket for good."""
        worker_socket = self.sockets.pop(key)
        worker_socket.probe.close()
        stop_listening(worker_socket.socket)

    def close(self) -> None:
        for key in list(self.sockets):
            self.discard(key)

    def turn_clients_away(self) -> bool:
        """Let no new client connect from now on, and return whether some are still queued."""
        for one in self.sockets.values():
            refuse_new_clients(one.socket)
        return any(one.waiting() for one in self.sockets.values())

    def connect(self, worker_socket: WorkerSocket) -> socket.socket:
        """Return a connection to that socket, or where the kernel cannot be told which, to any on the port."""
        if worker_socket.is_full:
            raise BlockingIOError(errno.EAGAIN, "the queue is full")
        return probe.connect(self.endpoint)

    def probe_workers(self, sockets_of: SocketsOf, now: float) -> None:
        """See which workers have begun to accept."""
        for one in self.sockets.values():
            if one.awaits_probe:
                one.probe.look(one.waiting(), partial(self._connect_for_probe, one), now)

    def _connect_for_probe(self, worker_socket: WorkerSocket) -> socket.socket:
        return self.connect(worker_socket)


class SingleWorkerPort(Port):
    """A port that only one worker has bound. The launcher keeps a copy of the socket, in case a second binds it too."""

    def __init__(self, key: SlotId, bound: socket.socket, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.owner = key
        self.sockets[key] = WorkerSocket(bound)


class PrivatePort(Port):
    """A free loopback port on which HAProxy reaches one slot's worker."""

    def __init__(self, key: SlotId) -> None:
        listening = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(endpoint_at(*listening.getsockname()))
        self.sockets[key] = WorkerSocket(listening)
