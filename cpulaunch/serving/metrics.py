"""`--metrics`: a read-only HTTP endpoint on the supervisor's loop, which no client can hold up."""

import socket
import time
from collections.abc import Callable
from functools import partial

from cpulaunch.core.model import Address
from cpulaunch.errors import UsageError
from cpulaunch.linux.endpoints import free_endpoints
from cpulaunch.linux.loop import EVENT_WRITE, Loop

_MAX_CLIENTS = 32
_REQUEST_LIMIT = 8192
_CLIENT_PATIENCE = 5.0
_REUSE_FACTOR = 20  # a page is served again for this many times as long as it took to make
_PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class _Client:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.request = b""
        self.answer = b""


class MetricsServer:
    """Serves `/ready` and `/metrics`, one request a connection."""

    def __init__(self, address: Address, loop: Loop, is_ready: Callable[[], bool], render: Callable[[], str]) -> None:
        self._loop = loop
        self._is_ready = is_ready
        self._render = render
        self._clients: dict[socket.socket, _Client] = {}
        self._page, self._page_expires = "", 0.0
        endpoint = free_endpoints(address, "--metrics")[0]
        try:
            self._socket = socket.create_server(
                endpoint.address, family=endpoint.family, dualstack_ipv6=endpoint.family == socket.AF_INET6
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"--metrics: cannot use {address}: {error}", "choose a free port") from None
        self._socket.setblocking(False)
        self.address = Address(address.host, endpoint.port)
        loop.watch(self._socket.fileno(), self._accept)

    def drop_slow_clients(self, now: float) -> None:
        for connection in [connection for connection, client in self._clients.items() if now >= client.deadline]:
            self._drop(connection)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return  # The client has gone already.
        if len(self._clients) >= _MAX_CLIENTS:
            self._drop(next(iter(self._clients)))
        connection.setblocking(False)
        self._clients[connection] = _Client(time.monotonic() + _CLIENT_PATIENCE)
        self._loop.watch(connection.fileno(), partial(self._receive, connection))

    def _drop(self, connection: socket.socket) -> None:
        self._loop.forget(connection.fileno())
        del self._clients[connection]
        connection.close()

    def _receive(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        try:
            data = connection.recv(_REQUEST_LIMIT + 1)
        except OSError:
            data = b""
        client.request += data
        if not data:
            self._drop(connection)
        elif len(client.request) > _REQUEST_LIMIT or b"\n\n" in client.request.replace(b"\r", b""):
            client.answer = self._answer(client.request)
            self._loop.watch(connection.fileno(), partial(self._send, connection), EVENT_WRITE)

    def _send(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        try:
            client.answer = client.answer[connection.send(client.answer) :]
        except OSError:
            client.answer = b""
        if not client.answer:
            self._drop(connection)

    def _answer(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        path = rest.partition(b" ")[0].partition(b"?")[0]
        if len(request) > _REQUEST_LIMIT:
            status, body = "431 Request Header Fields Too Large", "the request is too large\n"
        elif method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed", "only GET works here\n"
        elif path == b"/metrics":
            status, body = "200 OK", self._metrics()
        elif path != b"/ready":
            status, body = "404 Not Found", "try /ready or /metrics\n"
        elif self._is_ready():
            status, body = "200 OK", "ready\n"
        else:
            status, body = "503 Service Unavailable", "not ready\n"
        head = f"HTTP/1.1 {status}\r\nContent-Type: {_PLAIN_TEXT}\r\nContent-Length: {len(body)}\r\n"
        return f"{head}Connection: close\r\n\r\n{'' if method == b'HEAD' else body}".encode()

    def _metrics(self) -> str:
        began = time.monotonic()
        if began >= self._page_expires:
            self._page = self._render()
            self._page_expires = began + _REUSE_FACTOR * (time.monotonic() - began)
        return self._page
