"""Make a grpcio server that has no handler for TERM finish its calls before it dies of that signal.

The launcher cannot wait for them, since on an HTTP/2 connection a call that is under way looks like an idle channel.
"""

from __future__ import annotations

import functools
import os
import signal
import threading
import weakref
from typing import Any, Callable

from .. import worker

_NO_LIMIT = 86400.0  # The launcher keeps the deadline.

_servers: weakref.WeakSet[Any] = weakref.WeakSet()


def _die_of_term() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def _handle_term(finish: Callable[[], object]) -> None:
    """Call `finish` at a TERM, unless the program has a handler. One that it sets later replaces this."""

    def handler(*_: object) -> None:
        finish()

    def forget_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if worker.settings.launcher and is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
        os.register_at_fork(after_in_child=forget_in_child)


def _patch_threaded(module: Any) -> None:
    original = module._Server.start

    def finish() -> None:
        for stopped in [server.stop(_NO_LIMIT) for server in _servers]:
            stopped.wait()
        _die_of_term()

    @functools.wraps(original)
    def start(self: Any) -> None:
        original(self)
        _servers.add(self)
        _handle_term(finish)

    module._Server.start = start


def _patch_asyncio(module: Any) -> None:
    import asyncio

    original = module.Server.start

    async def finish(server: Any) -> None:
        try:
            await server.stop(_NO_LIMIT)
        finally:
            _die_of_term()

    @functools.wraps(original)
    async def start(self: Any) -> None:
        await original(self)
        loop = asyncio.get_running_loop()
        _handle_term(
            lambda: asyncio.run_coroutine_threadsafe(finish(self), loop) if loop.is_running() else _die_of_term()
        )

    module.Server.start = start


PATCHES = {"grpc._server": _patch_threaded, "grpc.aio._server": _patch_asyncio}
