"""Have a folder removed once the processes that use it have ended, even if they are killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import weakref
from typing import Any

# The shell leaves a job behind that is nobody's child. It outlasts a TERM to all of a launch, and waits for the pipe.
_REMOVER = 'trap "" HUP INT TERM; exec 3<&0; (read -r _ <&3; command -p rm -rf -- "$0") &'


def remove_after_use(folder: str) -> int:
    """Return a descriptor. The folder goes when that is closed, here and in each process forked from here."""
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
    """The temporary folders that a template's imports make. They last as long as it or one of its workers does."""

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
        """Also keep the first worker that ends from deleting them for all."""
        tempfile.mkdtemp, self._is_watching = self._make, False
        for finalizer in list(getattr(weakref.finalize, "_registry", ())):
            details = finalizer.peek()
            if details and isinstance(details[0], tempfile.TemporaryDirectory):
                finalizer.detach()
