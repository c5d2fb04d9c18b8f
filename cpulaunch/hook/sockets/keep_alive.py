"""Make a server that is about to stop tell its keep-alive clients to reconnect.

Unpatched, it closes their connections unannounced, and a request that is sent at that moment is lost.
"""

from __future__ import annotations

import _socket
import functools
import time
from typing import Any, Callable

from .. import protocol, worker

_NEXT_REQUEST_TIMEOUT = 1.0


def is_marked(secret: str) -> bool:
    """Return whether the launcher has begun to retire the worker with that secret. It takes a few microseconds."""
    try:
        trial = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    except OSError:
        return False
    try:
        return trial.connect_ex(protocol.leaving_address(worker.settings.launcher, secret)) == 0
    finally:
        trial.close()


async def _wait_while(has_clients: Callable[[], bool]) -> None:
    import asyncio

    deadline = time.monotonic() + _NEXT_REQUEST_TIMEOUT
    while has_clients() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


def _patch_uvicorn(module: Any) -> None:
    original = module.Server.shutdown

    def is_untold(connection: Any) -> bool:
        """A WebSocket has no cycle, and an answer that is yet to begin will have the header."""
        return hasattr(connection, "cycle") and getattr(connection.cycle, "response_started", True)

    @functools.wraps(original)
    async def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        state = self.server_state
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        for connection in state.connections:
            if getattr(connection, "cycle", None):  # a request that is under way
                connection.cycle.default_headers = state.default_headers
        await _wait_while(lambda: not self.force_exit and any(map(is_untold, state.connections)))
        await original(self, *args, **kwargs)

    module.Server.shutdown = shutdown


def _patch_aiohttp(module: Any) -> None:
    original, prepare = module.BaseRunner.cleanup, module.StreamResponse.prepare

    async def prepare_last_answer(self: Any, request: Any) -> Any:
        if not self.prepared:
            self.force_close()
        return await prepare(self, request)

    @functools.wraps(original)
    async def cleanup(self: Any) -> None:
        if self.server and is_marked(worker.settings.secret):
            module.StreamResponse.prepare = prepare_last_answer
            await _wait_while(lambda: not all(getattr(one, "_upgraded", False) for one in self.server.connections))
        await original(self)

    module.BaseRunner.cleanup = cleanup


def _patch_http_server(module: Any) -> None:
    """This server dies of TERM, so it must tell its clients while the launcher still holds that signal back."""
    original = module.BaseHTTPRequestHandler.end_headers

    @functools.wraps(original)
    def end_headers(self: Any) -> None:
        lines = getattr(self, "_headers_buffer", [])
        is_final = lines and not lines[0].startswith(b"HTTP/1.1 1")
        if is_final and not getattr(self, "close_connection", True) and is_marked(worker.settings.secret):
            lines[:] = [line for line in lines if not line.lower().startswith(b"connection:")]
            self.send_header("Connection", "close")
        original(self)

    module.BaseHTTPRequestHandler.end_headers = end_headers


PATCHES = {"uvicorn": _patch_uvicorn, "aiohttp.web": _patch_aiohttp, "http.server": _patch_http_server}
