"""See whether a port accepts connections. Listening is not enough: gunicorn listens first, and loads afterwards."""

import contextlib
import os
import socket
from collections.abc import Callable
from math import inf

from cpulaunch.linux.endpoints import Endpoint

CONNECT_TIMEOUT = 0.05
_LONGEST_UNIX_PATH = 107
_TRIES_FOR_EACH_SOCKET, _MOST_TRIES = 8, 256


def connect(endpoint: Endpoint) -> socket.socket:
    if endpoint.family != socket.AF_UNIX:
        return socket.create_connection(endpoint.nearby[1][:2], CONNECT_TIMEOUT)
    path = endpoint.address[0]
    with contextlib.ExitStack() as failed:
        client = failed.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        if len(os.fsencode(path)) > _LONGEST_UNIX_PATH:  # It was bound by a shorter, relative one.
            file = os.open(path, os.O_PATH)
            try:
                client.connect(f"/proc/self/fd/{file}")
            finally:
                os.close(file)
        else:
            client.connect(path)
        failed.pop_all()
    return client


def connect_to_each(endpoint: Endpoint, sockets: int, is_reached: Callable[[], object] = bool) -> socket.socket:
    """Connect often enough to be nearly sure of reaching each of several sockets, among which the kernel chooses."""
    for _ in range(min(_TRIES_FOR_EACH_SOCKET * sockets, _MOST_TRIES) if sockets > 1 else 0):
        if is_reached():
            break
        connect(endpoint).close()
    return connect(endpoint)


class Probe:
    """Tells whether a port accepts: it puts an empty connection in the queue, and sees the queue get shorter."""

    def __init__(self) -> None:
        self.accepted = False
        self.began = inf
        self.connection: socket.socket | None = None
        self._longest_queue = 0

    def look(self, waiting: int, connect: Callable[[], socket.socket], now: float) -> None:
        self.began = min(self.began, now)
        if waiting or self._longest_queue:
            self.accepted = waiting < self._longest_queue
            self._longest_queue = max(self._longest_queue, waiting)
            return
        with contextlib.suppress(OSError):  # The next look tries again, and --ready-timeout reports the end of it.
            self.connection = connect()
            self._longest_queue = 1
            self.connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
