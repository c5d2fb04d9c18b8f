"""Make a stopping uvicorn tell keep-alive clients to reconnect. Unpatched, it may close while one is sending."""

from __future__ import annotations

import functools
import time
from typing import Any

_NEXT_REQUEST_TIMEOUT = 1.0


def _patch_uvicorn(module: Any) -> None:
    original = module.Server.shutdown

    @functools.wraps(original)
    async def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        import asyncio

        state, deadline = self.server_state, time.monotonic() + _NEXT_REQUEST_TIMEOUT
        state.default_headers = [*state.default_headers, (b"connection", b"close")]
        for connection in state.connections:
            if getattr(connection, "cycle", None):  # a request that is under way
                connection.cycle.default_headers = state.default_headers
        while state.connections and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await original(self, *args, **kwargs)

    module.Server.shutdown = shutdown


PATCHES = {"uvicorn": _patch_uvicorn}
