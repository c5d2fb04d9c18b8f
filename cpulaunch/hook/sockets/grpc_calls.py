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

from .. import protocol, worker
from .keep_alive import is_marked

_NO_LIMIT = 86400.0  # The launcher keeps the deadline.

_servers: weakref.WeakSet[Any] = weakref.WeakSet()
_got_term = threading.Event()


def _grace() -> float:
    """Return how long calls may go on. An endless stream must not hold up a stop of the whole launch."""
    return worker.settings.stop_wait if is_marked(protocol.WHOLE_LAUNCH) else _NO_LIMIT


def _die_of_term() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _handle_term(begin_to_finish: Callable[[], object]) -> None:
    """Call that function at the first TERM, unless the program has a handler. One that it sets later replaces this."""

    def handler(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _got_term.set()
        begin_to_finish()

    def forget_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if worker.settings.launcher and is_unhandled and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
        os.register_at_fork(after_in_child=forget_in_child)


def _patch_threaded(module: Any) -> None:
    original_start, original_wait = module._Server.start, module._Server.wait_for_termination

    def finish() -> None:
        for stopped in [server.stop(_grace()) for server in _servers]:
            stopped.wait()
        _die_of_term()

    @functools.wraps(original_start)
    def start(self: Any) -> None:
        original_start(self)
        _servers.add(self)
        _handle_term(lambda: threading.Thread(target=finish).start())  # The calls may need the main thread.

    @functools.wraps(original_wait)
    def wait_for_termination(self: Any, *args: Any, **kwargs: Any) -> Any:
        timed_out = original_wait(self, *args, **kwargs)
        if _got_term.is_set() and not timed_out:
            threading.Event().wait()  # What follows in the program does not run after a TERM, and would be cut short.
        return timed_out

    module._Server.start, module._Server.wait_for_termination = start, wait_for_termination


def _patch_asyncio(module: Any) -> None:
    import asyncio

    original = module.Server.start

    async def finish(server: Any) -> None:
        try:
            await server.stop(_grace())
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
