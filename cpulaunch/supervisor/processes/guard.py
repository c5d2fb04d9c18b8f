"""A helper process that kills the workers and their descendants if the launcher is killed.

The parent-death signal reaches only the workers themselves, not what they have started.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

from cpulaunch.host import processes
from cpulaunch.linux import libc, signals

_SHELL = "/bin/sh"
_LEDGER_FD = 3
_SPARE_LINES = 1024


class Guard:
    """The launcher's end of the guard, which kills the processes in a ledger once a pipe to the launcher closes."""

    def __init__(self) -> None:
        self._covered: dict[int, int] = {}
        self._lines = 0
        self._ledger = libc.nameless_file("cpulaunch-guard")
        self._start()

    def restart(self) -> None:
        """Replace a guard that has been killed. The ledger has outlived it."""
        os.close(self._writer)
        self._start()

    def _start(self) -> None:
        reader, self._writer = os.pipe()
        home = str(Path(__file__).absolute().parents[3])
        code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import stand_by; stand_by()"
        argv = [sys.executable, "-ISc", code, home]
        if os.access(_SHELL, os.X_OK):
            # A shell waits in a fraction of Python's memory, and starts Python only if there is work to do.
            argv = [_SHELL, "-c", 'read dismissed || exec "$@"', "guard", *argv]
        descriptors = [
            (os.POSIX_SPAWN_DUP2, reader, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            (os.POSIX_SPAWN_DUP2, self._ledger, _LEDGER_FD),
        ]
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        try:
            self.pid = os.posix_spawn(argv[0], argv, libraries, file_actions=descriptors, setpgroup=0)
        finally:
            os.close(reader)

    def protect(self, pid: int, started: int = 0) -> None:
        """Cover the session that `pid` leads, or with its start time, that one process."""
        self._covered[pid] = started
        self._record(pid, started)

    def forget(self, pid: int) -> None:
        if self._covered.pop(pid, None) is not None:
            self._record(-pid, 0)

    def _record(self, pid: int, started: int) -> None:
        entries = [(pid, started)]
        if self._lines > 2 * len(self._covered) + _SPARE_LINES:
            os.ftruncate(self._ledger, os.lseek(self._ledger, 0, os.SEEK_SET))
            entries, self._lines = list(self._covered.items()), 0
        os.write(self._ledger, b"".join(b"%d %d\n" % entry for entry in entries))
        self._lines += len(entries)

    def dismiss(self, all_ended: bool) -> None:
        """Let the guard go, or if the launcher is leaving before its workers, let it act."""
        if all_ended:
            with contextlib.suppress(BrokenPipeError):  # It has been killed, and needs no dismissal.
                os.write(self._writer, b"\n")
        os.close(self._writer)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def stand_by() -> None:
    """In the guard: wait for the launcher's end, and unless dismissed, kill what the ledger names."""
    if os.read(0, 1):
        return
    covered: dict[int, int] = {}
    for line in os.pread(_LEDGER_FD, os.fstat(_LEDGER_FD).st_size, 0).splitlines():
        pid, started = map(int, line.split())
        if pid > 0:
            covered[pid] = started
        else:
            covered.pop(-pid, None)
    sessions = {pid for pid, started in covered.items() if not started}
    everyone = processes.table()
    roots = [one.pid for one in everyone if one.session in sessions or covered.get(one.pid) == one.started > 0]
    for leader in sessions:
        signals.send(-leader, signal.SIGKILL)
    for member in processes.with_descendants(roots, everyone):
        signals.send(member.pid, signal.SIGKILL)
