"""A helper process that kills the workers' families if the launcher is killed.

The parent-death signal reaches only the workers themselves, not what they have started.
"""

import contextlib
import os
import signal

from cpulaunch.host import processes
from cpulaunch.runtime import signals


class Guard:
    """Waits on a pipe that only the launcher holds open."""

    def __init__(self) -> None:
        reader, self._writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                os.dup2(reader, 0)
                os.closerange(1, self._writer + 1)
                _stand_by()
            finally:
                os._exit(0)
        os.close(reader)

    def protect(self, pid: int, started: int = 0) -> None:
        """Cover the session that `pid` leads, or with its start time, that one process."""
        self._tell(pid, started)

    def forget(self, pid: int) -> None:
        self._tell(-pid, 0)

    def _tell(self, pid: int, started: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._writer, b"%d %d\n" % (pid, started))

    def dismiss(self) -> None:
        os.close(self._writer)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _stand_by() -> None:
    covered: dict[int, int] = {}
    with open(0, "rb") as orders:
        for line in orders:
            pid, started = map(int, line.split())
            if pid > 0:
                covered[pid] = started
            else:
                covered.pop(-pid, None)
    if not covered:
        return
    sessions = {pid for pid, started in covered.items() if not started}
    everyone = processes.table()
    roots = [one.pid for one in everyone if one.session in sessions or covered.get(one.pid) == one.started > 0]
    for leader in sessions:
        signals.send(-leader, signal.SIGKILL)
    for member in processes.with_descendants(roots, everyone):
        signals.send(member.pid, signal.SIGKILL)
