"""A read-only HTTP endpoint on the supervisor's loop, which no client can hold up."""

import socket
import time
from collections.abc import Callable
from functools import partial

from cpulaunch.core.model import Address
from cpulaunch.errors import UsageError
from cpulaunch.linux.endpoints import free_endpoints
from cpulaunch.linux.loop import EVENT_READ, EVENT_WRITE, Loop

_MAX_CLIENTS = 32
_REQUEST_LIMIT = 8192
_CLIENT_PATIENCE = 10.0
_REUSE_FACTOR = 20  # a page is served again for this many times as long as it took to make
_PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"

Reply = Callable[[str, bytes], None]  # takes the status and the body
Route = Callable[[bytes, Reply], None]  # takes a path, and replies now or later


class _Client:
    def __init__(self) -> None:
        self.request = b""
        self.answer = memoryview(b"")


class PageServer:
    """Serves one request a connection."""

    def __init__(self, listening: socket.socket, loop: Loop, route: Route) -> None:
        self._loop = loop
        self._route = route
        self._clients: dict[socket.socket, tuple[_Client, Callable[[], None]]] = {}
        self.socket = listening
        listening.setblocking(False)
        loop.watch(listening.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self.socket.accept()
        except OSError:
            return  # The client has gone already.
        if len(self._clients) >= _MAX_CLIENTS:
            self._drop(next(iter(self._clients)))
        connection.setblocking(False)
        self._clients[connection] = _Client(), partial(self._drop, connection)
        self._wait_for(connection, self._receive, EVENT_READ)

    def _wait_for(self, connection: socket.socket, go_on: Callable[[socket.socket], None], events: int) -> None:
        """Give a client a limited time to send its request, or to take its answer."""
        self._loop.call_at(time.monotonic() + _CLIENT_PATIENCE, self._clients[connection][1])
        self._loop.watch(connection.fileno(), partial(go_on, connection), events)

    def _drop(self, connection: socket.socket) -> None:
        self._loop.forget(connection.fileno())
        self._loop.cancel(self._clients.pop(connection)[1])
        connection.close()

    def _receive(self, connection: socket.socket) -> None:
        client = self._clients[connection][0]
        try:
            data = connection.recv(_REQUEST_LIMIT + 1)
        except OSError:
            data = b""
        client.request += data
        method, _, rest = client.request.partition(b" ")
        reply = partial(self._reply, connection)
        if not data:
            self._drop(connection)
        elif len(client.request) > _REQUEST_LIMIT:
            reply("431 Request Header Fields Too Large", b"the request is too large\n")
        elif b"\n\n" not in client.request.replace(b"\r", b""):
            return
        elif method not in (b"GET", b"HEAD"):
            reply("405 Method Not Allowed", b"only GET works here\n")
        else:
            self._loop.forget(connection.fileno())
            self._loop.cancel(self._clients[connection][1])  # The time that the page takes is not the client's.
            self._route(rest.partition(b" ")[0].partition(b"?")[0], reply)

    def _reply(self, connection: socket.socket, status: str, body: bytes) -> None:
        if connection in self._clients:
            client = self._clients[connection][0]
            head = f"HTTP/1.1 {status}\r\nContent-Type: {_PLAIN_TEXT}\r\nContent-Length: {len(body)}\r\n"
            answer = f"{head}Connection: close\r\n\r\n".encode() + (b"" if client.request.startswith(b"HEAD") else body)
            client.answer = memoryview(answer)
            self._wait_for(connection, self._send, EVENT_WRITE)

    def _send(self, connection: socket.socket) -> None:
        client = self._clients[connection][0]
        try:
            client.answer = client.answer[connection.send(client.answer) :]
        except OSError:
            client.answer = memoryview(b"")
        if not client.answer:
            self._drop(connection)


class MetricsServer:
    """`--metrics`: serves `/ready` and `/metrics`. `add_workers` gets the launcher's own page, and may add to it."""

    def __init__(
        self,
        address: Address,
        loop: Loop,
        is_ready: Callable[[], bool],
        render: Callable[[], str],
        add_workers: Callable[[bytes, Reply], None],
    ) -> None:
        self._is_ready = is_ready
        self._render = render
        self._add_workers = add_workers
        self._page, self._page_expires = "", 0.0
        endpoint = free_endpoints(address, "--metrics")[0]
        try:
            listening = socket.create_server(
                endpoint.address, family=endpoint.family, dualstack_ipv6=endpoint.family == socket.AF_INET6
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"--metrics: cannot use {address}: {error}", "choose a free port") from None
        self.address = Address(address.host, endpoint.port)
        PageServer(listening, loop, self._route)

    def _route(self, path: bytes, reply: Reply) -> None:
        if path == b"/metrics":
            self._add_workers(self._metrics().encode(), reply)
        elif path != b"/ready":
            reply("404 Not Found", b"try /ready or /metrics\n")
        elif self._is_ready():
            reply("200 OK", b"ready\n")
        else:
            reply("503 Service Unavailable", b"not ready\n")

    def _metrics(self) -> str:
        began = time.monotonic()
        if began >= self._page_expires:
            self._page = self._render()
            self._page_expires = began + _REUSE_FACTOR * (time.monotonic() - began)
        return self._page
