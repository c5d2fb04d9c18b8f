"""Share a Unix socket among the workers, and keep each server from removing its file as it starts and ends."""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import os
import stat
import time

from .. import protocol, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

_TRIES = 200
_shared: set[str] = set()


@contextlib.contextmanager
def _folder_lock(path: str) -> Iterator[None]:
    """Lock the folder of `path`, so that one worker at a time binds or removes a socket there."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The real call has the error that the program expects.
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            stack.callback(os.close, folder)
            for _ in range(_TRIES):  # Another program may keep the folder locked.
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def bind(
    sock: Any, path: str, real_bind: Callable[[], None], ask: Callable[[protocol.Record, int], int | None]
) -> None:
    """Take the launcher's socket for `path`. If it has none yet, bind this one and give it a copy."""
    request = protocol.Bind(secret=worker.settings.secret, address=[path], is_for_metrics=False)
    with _folder_lock(path):
        lent = ask(request, sock.fileno())
        if lent is None:
            real_bind()
            lent = ask(request, sock.fileno())
    if lent is not None:
        worker.replace_descriptor(sock.fileno(), lent)
        _shared.add(path)


def remove_unless_live(path: str, real_remove: Callable[[], None]) -> None:
    if path in _shared:
        return  # The launcher removes it, and may have done so already.
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        real_remove()
        return
    with _folder_lock(path), contextlib.suppress(FileNotFoundError):  # Another worker has found it stale too.
        if not _is_listened_on(path):
            real_remove()


def _is_listened_on(path: str) -> bool:
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as client:
        client.setblocking(False)
        try:
            client.connect(path if len(path) < 100 else os.path.relpath(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True
