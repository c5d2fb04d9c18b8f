"""One worker's listening socket. The launcher keeps it open across a restart, so the successor gets its queue."""

import os
import socket
import struct

from cpulaunch.linux import arrivals
from cpulaunch.linux.loop import EVENT_READ, is_ready
from cpulaunch.serving.sockets.probe import Probe

_QUEUE = struct.Struct("24xII")  # on a listener, tcp_info has the accept queue's length and limit here
BACKLOG = 65535  # the kernel caps it at net.core.somaxconn


def copy_of(original: socket.socket) -> socket.socket:
    """Duplicate a socket. Unlike `dup`, this leaves alone whether it blocks, which all its copies have in common."""
    return socket.socket(fileno=os.dup(original.fileno()))


def inode_of(member: socket.socket) -> int:
    return os.fstat(member.fileno()).st_ino


class WorkerSocket:
    """One slot's socket, and what is known of the worker that accepts from it."""

    def __init__(self, listening: socket.socket) -> None:
        self.socket = listening
        self.inode = inode_of(listening)
        self.is_lent = False  # to the present worker
        self.probe = Probe()
        self.has_served = False  # some worker has served on it, so connections may wait here for its successor
        self.own_waiting = 0  # the launcher's own connections that the last worker has left in the queue
        self.abandoned = 0  # for how many periodic checks its worker has lived on without it
        self.busy_at = 0.0  # when a connection was last seen waiting, while it drains
        self.announces = False  # its new connections signal the launcher

    @property
    def listens(self) -> bool:
        """False once a worker has shut the socket down, which it does for every copy."""
        return bool(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

    @property
    def awaits_probe(self) -> bool:
        return self.is_lent and not self.probe.accepted

    def _queue(self) -> tuple[int, int]:
        try:
            return _QUEUE.unpack(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUE.size))
        except (OSError, struct.error):
            return 0, 0  # A sandbox may not tell.

    @property
    def queued(self) -> int:
        return self._queue()[0]

    def waiting(self) -> int:
        """Count the connections that wait for this worker. Where the kernel gives no count, any number is 1."""
        return self.queued or int(self.listens and is_ready(self.socket.fileno(), EVENT_READ))

    @property
    def is_full(self) -> bool:
        length, limit = self._queue()
        return length > limit

    def announce(self, wanted: bool) -> None:
        if wanted != self.announces:
            arrivals.announce(self.socket, wanted)
        self.announces = wanted

    def lend(self) -> socket.socket:
        self.is_lent, self.abandoned = True, 0
        return self.socket

    def forget_worker(self) -> None:
        self.probe.close()
        self.probe, self.is_lent, self.abandoned = Probe(), False, 0
