"""Have a folder removed once the processes that use it have ended, even if they are killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import weakref
from typing import Any

# An orphaned background job removes the folder when the pipe closes. It ignores a TERM that is sent to a whole launch.
_REMOVER = 'trap "" HUP INT TERM; exec 3<&0; (read -r _ <&3; command -p rm -rf -- "$0") &'


def remove_after_use(folder: str) -> int:
    """Return a descriptor, and have the folder removed once this process and all its forks have closed that."""
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):  # Without a shell the folder stays.
        subprocess.run(
            ["/bin/sh", "-c", _REMOVER, os.path.abspath(folder)],
            stdin=reader,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},  # With a worker's variables or session, it would be killed with that worker.
            start_new_session=True,
        )
    os.close(reader)
    return writer


class SharedFolders:
    """Keeps the temporary folders that a template's imports make until it and all its workers have ended."""

    def __init__(self) -> None:
        self.descriptors: set[int] = set()
        self._make = tempfile.mkdtemp
        self._is_watching = True
        tempfile.mkdtemp = self._make_shared

    def _make_shared(self, *args: Any, **kwargs: Any) -> Any:
        folder = self._make(*args, **kwargs)
        if self._is_watching:  # A library may have kept this function.
            self.descriptors.add(remove_after_use(folder))
        return folder

    def stop_watching(self) -> None:
        """Restore `mkdtemp`, and detach the finalizers by which the first worker to end would delete the folders."""
        tempfile.mkdtemp, self._is_watching = self._make, False
        for finalizer in list(getattr(weakref.finalize, "_registry", ())):
            details = finalizer.peek()
            if details and isinstance(details[0], tempfile.TemporaryDirectory):
                finalizer.detach()
