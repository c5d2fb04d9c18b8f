"""One HTTP GET that never blocks the loop."""

import re
import socket
from collections.abc import Callable

from cpulaunch.linux.loop import EVENT_WRITE, Loop

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_STATUS_LINE_SIZE = 12
_ANSWER_LIMIT = 1 << 20


class Check:
    """Calls `answered` once, with the HTTP status, or with None if the connection ends without one."""

    def __init__(
        self, loop: Loop, connection: socket.socket, path: str, answered: Callable[[int | None], None]
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._path = path
        self._answered = answered
        self._beginning = b""
        self._received = 0
        self.pending = True
        connection.setblocking(False)
        loop.watch(connection.fileno(), self._send, EVENT_WRITE)

    def _send(self) -> None:
        request = f"GET {self._path} HTTP/1.1\r\nHost: localhost\r\nUser-Agent: cpulaunch\r\nConnection: close\r\n\r\n"
        try:
            self._connection.sendall(request.encode())
        except OSError:
            self._conclude()
            self.close()
        else:
            self._loop.watch(self._connection.fileno(), self._receive)

    def _receive(self) -> None:
        try:
            data = self._connection.recv(1 << 16)
        except OSError:
            data = b""
        self._beginning = (self._beginning + data)[:_STATUS_LINE_SIZE]
        self._received += len(data)
        if not data or self._received >= _STATUS_LINE_SIZE:
            self._conclude()
        # The rest is read too, because closing early would put a reset connection in the server's log.
        if not data or self._received > _ANSWER_LIMIT:
            self.close()

    def _conclude(self) -> None:
        if self.pending:
            self.pending = False
            status = _STATUS_LINE.match(self._beginning)
            self._answered(int(status[1]) if status else None)

    def close(self) -> None:
        self.pending = False
        if self._connection.fileno() >= 0:
            self._loop.forget(self._connection.fileno())
            self._connection.close()
