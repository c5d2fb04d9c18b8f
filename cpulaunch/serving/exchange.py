"""One request to a worker, which never blocks the loop."""

import socket
import struct
from collections.abc import Callable

from cpulaunch.linux.loop import EVENT_WRITE, Loop

_CREDENTIALS = struct.Struct("iII")


def http_get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\nUser-Agent: cpulaunch\r\nConnection: close\r\n\r\n".encode()


class Exchange:
    """Sends a request. Calls `heard` each time that more of the answer has come, and when it `is_over`."""

    def __init__(
        self, loop: Loop, connection: socket.socket, request: bytes, heard: Callable[["Exchange"], None], limit: int
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._request = request
        self._heard = heard
        self._limit = limit
        self.answer = bytearray()
        self.sender: int | None = None  # the pid, which only a Unix socket tells
        connection.setblocking(False)
        if connection.family == socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        loop.watch(connection.fileno(), self._send, EVENT_WRITE)

    @property
    def is_over(self) -> bool:
        return self._connection.fileno() < 0

    def _send(self) -> None:
        try:
            self._connection.sendall(self._request)
        except OSError:
            self.close()
            self._heard(self)
        else:
            self._loop.watch(self._connection.fileno(), self._receive)

    def _receive(self) -> None:
        try:
            data, extras, _, _ = self._connection.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
        except OSError:
            data, extras = b"", []
        if data and extras:
            self.sender = _CREDENTIALS.unpack(extras[0][2])[0]
        self.answer += data
        if not data or len(self.answer) > self._limit:
            self.close()
        self._heard(self)

    def close(self) -> None:
        if not self.is_over:
            self._loop.forget(self._connection.fileno())
            self._connection.close()
