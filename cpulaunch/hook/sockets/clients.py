"""Behind HAProxy, give a connection the address of its client, so that a server trusts whom it would trust alone.

HAProxy makes a connection for each request, and names the client in a header. That is peeked at, and left in place.
"""

from __future__ import annotations

import _socket
import os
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


def _peer(sock: Any, descriptor: int, real: Any, *, is_new: bool) -> Any:
    """Return a connection's client. Only a new one is peeked at, because later a body might pass for the head."""
    if sock.getsockname() != ("127.0.0.1", worker.settings.private_port):
        return real
    inode = os.fstat(descriptor).st_ino
    if _clients.get(descriptor, (None,))[0] != inode:
        _clients[descriptor] = inode, _client_of(descriptor) if is_new else None
    return _clients[descriptor][1] or real


def _patch_socket(socket_class: Any) -> None:
    real_accept, real_getpeername = socket_class._accept, socket_class.getpeername

    def accept(self: Any) -> tuple[int, Any]:
        descriptor, real = real_accept(self)
        return descriptor, _peer(self, descriptor, real, is_new=True)

    def getpeername(self: Any) -> Any:
        return _peer(self, self.fileno(), real_getpeername(self), is_new=False)

    socket_class._accept, socket_class.getpeername = accept, getpeername


class _Transport:
    """Stands for a transport of uvloop, whose own `peername` is set in native code and cannot be changed."""

    def __init__(self, transport: Any, client: Any) -> None:
        self._transport = transport
        self._client = client

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._client if name == "peername" else self._transport.get_extra_info(name, default)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _FirstProtocol:
    """Finds the client of a connection that uvloop has accepted, and then hands over to the server's own protocol."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def connection_made(self, transport: Any) -> None:
        transport.set_protocol(self._own)
        sock = transport.get_extra_info("socket")
        client = _peer(sock, sock.fileno(), None, is_new=True)
        self._own.connection_made(_Transport(transport, client) if client else transport)


def _patch_uvloop(module: Any) -> None:
    real_create_server = module.Loop.create_server

    async def create_server(self: Any, protocol_factory: Any, *arguments: Any, **options: Any) -> Any:
        def first_protocol() -> _FirstProtocol:
            return _FirstProtocol(protocol_factory())

        is_plain = worker.settings.private_port and not options.get("ssl")
        return await real_create_server(self, first_protocol if is_plain else protocol_factory, *arguments, **options)

    module.Loop.create_server = create_server


PATCHES = {
    "socket": lambda module: _patch_socket(module.socket),
    "gevent._socket3": lambda module: _patch_socket(module._wrefsocket),
    "uvloop": _patch_uvloop,
}
