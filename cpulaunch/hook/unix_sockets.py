"""Share a Unix socket among the workers. Each server would remove the last one's file, as it starts and as it ends."""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import os
import stat

from . import protocol, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator


@contextlib.contextmanager
def _turn(path: str) -> Iterator[None]:
    """Keep other workers from the folder's sockets meanwhile."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The real call has the error that the program expects.
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def bind(
    sock: Any, path: str, real_bind: Callable[[], None], ask: Callable[[protocol.Record, int], int | None]
) -> None:
    """Take the launcher's socket for `path`. If it has none yet, bind this one and give it a copy."""
    request = protocol.Bind(secret=worker.settings.secret, address=[path], is_for_metrics=False)
    with _turn(path):
        lent = ask(request, sock.fileno())
        if lent is None:
            real_bind()
            lent = ask(request, sock.fileno())
    if lent is not None:
        is_blocking = os.get_blocking(sock.fileno())
        os.dup2(lent, sock.fileno(), os.get_inheritable(sock.fileno()))
        os.close(lent)
        os.set_blocking(sock.fileno(), is_blocking)


def remove_unless_live(path: str, real_remove: Callable[[], None]) -> None:
    with _turn(path):
        if not (stat.S_ISSOCK(os.lstat(path).st_mode) and _is_listened_on(path)):
            real_remove()


def _is_listened_on(path: str) -> bool:
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as client:
        client.setblocking(False)
        try:
            client.connect(path if len(path) < 100 else os.path.relpath(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True
