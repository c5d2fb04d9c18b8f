"""One listening socket that all workers accept from: a Unix socket, or one that systemd has passed in.

Neither can be steered. Whichever worker is free takes the next connection, until its own handling of TERM stops that.
"""

import contextlib
import errno
import os
import socket
import stat
import time

from cpulaunch.core.model import Address
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import UsageError
from cpulaunch.hook.protocol import LISTEN_FD
from cpulaunch.host import network
from cpulaunch.linux.endpoints import Endpoint, endpoint_of
from cpulaunch.serving.sockets import probe
from cpulaunch.serving.sockets.ports import Port, SocketsOf
from cpulaunch.serving.sockets.worker_socket import BACKLOG, WorkerSocket, copy_of

_PROBE_INTERVAL = 0.2
_TIME_TO_ACCEPT = 0.005  # A server that takes one connection at a time is held up for this long.
_MOST_PROBES = 16


class _Copy(WorkerSocket):
    def waiting(self) -> int:
        """Return 0, since what waits in the shared queue is for any worker."""
        return 0


class SharedQueue(Port):
    """A port on which each worker has a copy of the one socket."""

    def __init__(self, listening: socket.socket, path: str = "") -> None:
        """`path` is the socket's file, if that is this launch's to remove."""
        name = listening.getsockname()
        is_unix = listening.family == socket.AF_UNIX
        super().__init__(endpoint_of(listening, (path or os.fsdecode(name), 0) if is_unix else name))
        self._whole = WorkerSocket(listening)
        self._name = name
        self._file = os.stat(path).st_ino if path else None
        self._next_probe = 0.0

    @property
    def inodes(self) -> set[int]:
        return {self._whole.inode}

    def socket_for(self, key: SlotId, offered: socket.socket | None = None) -> WorkerSocket:
        if key not in self.sockets:
            self.sockets[key] = _Copy(copy_of(self._whole.socket))
        return self.sockets[key]

    def discard(self, key: SlotId) -> None:
        self.sockets.pop(key).socket.close()

    def connect(self, worker_socket: WorkerSocket) -> socket.socket:
        return probe.connect(self.endpoint)

    def probe_workers(self, sockets_of: SocketsOf, now: float) -> None:
        """Offer a few empty connections, and see who holds one. Older workers may take them all, so this repeats."""
        unproven = {key: one for key, one in self.sockets.items() if one.awaits_probe}
        if not unproven or now < self._next_probe:
            return
        self._next_probe = now + _PROBE_INTERVAL
        with contextlib.ExitStack() as opened:
            with contextlib.suppress(OSError):  # The queue is full, which will do as well.
                for _ in range(0 if self._whole.waiting() else min(len(self.sockets), _MOST_PROBES)):
                    opened.enter_context(probe.connect(self.endpoint))
            time.sleep(_TIME_TO_ACCEPT)
            accepted = network.connections_to(self._name) - self.inodes
            for key, one in unproven.items():
                one.probe.accepted = bool(accepted & sockets_of(key))

    def turn_clients_away(self) -> bool:
        """Remove the socket's file, and return whether clients still wait. A passed-in socket keeps its clients."""
        with contextlib.suppress(OSError):  # It has been removed, or replaced by another's.
            if os.stat(self.endpoint.address[0]).st_ino == self._file:
                os.unlink(self.endpoint.address[0])
        return self._file is not None and bool(self._whole.waiting())

    def close(self) -> None:
        self.turn_clients_away()
        super().close()
        self._whole.socket.close()


def open_shared_queue(listen: Address) -> SharedQueue:
    if listen.is_passed_in:
        os.set_inheritable(LISTEN_FD, False)
        listening = socket.socket(fileno=LISTEN_FD)
        with contextlib.suppress(OSError):  # It is not a TCP socket.
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvicorn relies on the listener for it
        return SharedQueue(listening)
    listening = socket.socket(socket.AF_UNIX)
    try:
        _remove_if_stale(listen.path)
        listening.bind(listen.path)
    except OSError as error:
        message = f"--listen: cannot use {listen}: {error.strerror or error}"
        raise UsageError(message, "choose a free path of under 108 bytes, in a folder that you may write to") from None
    listening.listen(BACKLOG)
    return SharedQueue(listening, os.path.abspath(listen.path))


def _remove_if_stale(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "that file is not a socket")
        try:
            probe.connect(Endpoint(socket.AF_UNIX, (path, 0), v6_only=False)).close()
        except ConnectionRefusedError:
            os.unlink(path)
        else:
            raise OSError(errno.EADDRINUSE, "another server listens on it")
