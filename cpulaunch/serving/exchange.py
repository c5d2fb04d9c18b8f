"""One request to a worker, which never blocks the loop."""

import re
import socket
import struct
from collections.abc import Callable

from cpulaunch.linux.loop import EVENT_READ, EVENT_WRITE, Loop

HOST = "localhost"
_CREDENTIALS = struct.Struct("iII")
_INTERIM_HEADS = re.compile(rb"(?:HTTP/1\.[01] 1(?!01)[0-9]{2}.*\n(?:[^\r\n].*\n)*\r?\n)*")


def http_get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\nUser-Agent: cpulaunch\r\nConnection: close\r\n\r\n".encode()


def without_interim_answers(answer: bytes) -> bytes:
    """Return what follows the complete 1xx answers, such as 103 Early Hints. A 101 is final, since HTTP ends there."""
    interim = _INTERIM_HEADS.match(answer)
    return answer[interim.end() :] if interim else answer


class Exchange:
    """Sends a request. Calls `heard` each time that more of the answer has come, and when it `is_over`."""

    def __init__(
        self, loop: Loop, connection: socket.socket, request: bytes, heard: Callable[["Exchange"], None], limit: int
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._unsent = memoryview(request)
        self._heard = heard
        self._limit = limit
        self.answer = bytearray()
        self.sender: int | None = None  # the pid, which only a Unix socket tells
        connection.setblocking(False)
        if connection.family == socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        loop.watch(connection.fileno(), self._send, EVENT_READ | EVENT_WRITE)

    @property
    def is_over(self) -> bool:
        return self._connection.fileno() < 0

    def _send(self) -> None:
        """Send as much as fits, and read meanwhile, since a server may answer before it has a large body."""
        try:
            self._unsent = self._unsent[self._connection.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._loop.watch(self._connection.fileno(), self._receive)
        self._receive()

    def _receive(self) -> None:
        try:
            data, extras, _, _ = self._connection.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
        except BlockingIOError:
            return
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
