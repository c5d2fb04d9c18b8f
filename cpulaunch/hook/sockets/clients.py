"""Behind HAProxy, give a connection the address of its client, so that a server trusts whom it would trust alone.

HAProxy makes a connection for each request, and names the client in a header. That is peeked at, and left in place.
"""

from __future__ import annotations

import _socket
import os
import sys
import time

from .. import protocol, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HEADER = f"\r\n{protocol.CLIENT_HEADER}: ".encode()
_LONGEST_HEAD = 1 << 17
_HEAD_TIMEOUT = 1.0
_UNKNOWN = "0.0.0.0", 0

_clients: dict[int, tuple[int, Any]] = {}  # by descriptor, with the inode that tells one use of it from the next


def _client_of(descriptor: int) -> tuple[str, int] | None:
    """Return the client that HAProxy's header names, or None for another connection, such as a health check."""
    blocking, deadline = os.get_blocking(descriptor), time.monotonic() + _HEAD_TIMEOUT
    connection = _socket.socket(fileno=descriptor)
    try:
        connection.settimeout(_HEAD_TIMEOUT)
        while time.monotonic() < deadline:
            head, end, _ = connection.recv(_LONGEST_HEAD, _socket.MSG_PEEK).partition(b"\r\n\r\n")
            if end or not head:
                words = head.partition(_HEADER)[2].split(None, 2)
                return (words[0].decode(), int(words[1])) if words else None
            os.sched_yield()
    except (OSError, ValueError, IndexError):
        pass
    finally:
        connection.detach()
        os.set_blocking(descriptor, blocking)
    return _UNKNOWN


def _patch(socket_class: Any) -> None:
    real_accept, real_getpeername = socket_class._accept, socket_class.getpeername

    def peer(sock: Any, descriptor: int, real: Any, may_be_new: bool) -> Any:
        if sock.getsockname() != ("127.0.0.1", worker.settings.private_port):
            return real
        inode = os.fstat(descriptor).st_ino
        if _clients.get(descriptor, (None,))[0] != inode:
            _clients[descriptor] = inode, _client_of(descriptor) if may_be_new else None
        return _clients[descriptor][1] or real

    def accept(self: Any) -> tuple[int, Any]:
        descriptor, real = real_accept(self)
        return descriptor, peer(self, descriptor, real, True)

    def getpeername(self: Any) -> Any:
        # uvloop accepts in native code. uvicorn asks before it reads; for others, a body might pass for the head.
        is_uvicorn = sys._getframe(1).f_globals.get("__name__") == "uvicorn.protocols.utils"
        return peer(self, self.fileno(), real_getpeername(self), is_uvicorn)

    socket_class._accept, socket_class.getpeername = accept, getpeername


PATCHES = {"socket": lambda module: _patch(module.socket), "gevent._socket3": lambda module: _patch(module._wrefsocket)}
