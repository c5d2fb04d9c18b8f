"""Notice input that no worker will read. Several cannot share one stream, so each gets an empty one."""

import fcntl
import os
import stat

from cpulaunch.core.model import Note
from cpulaunch.host import processes


def notes(workers: int) -> tuple[Note, ...]:
    if workers < 2 or not _has_input():
        return ()
    message = f"standard input goes to none of the {workers} workers"
    hint = "have each open a file and take its part by rank, or pipe into `xargs -P` in front of cpulaunch"
    return (Note("input-dropped", message, hint, warning=True),)


def _has_input() -> bool:
    """An idle pipe, as from `docker run -i` or a CI runner, is no input. That of a shell's pipeline is."""
    try:
        status = os.fstat(0)
        if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISREG(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
            return False
        import termios  # Most launches have no input, and start sooner without it.

        unread = any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
    return unread or (stat.S_ISFIFO(status.st_mode) and any(_writes_to(pid, status) for pid in _siblings()))


def _siblings() -> list[int]:
    return [one.pid for one in processes.table() if one.parent == os.getppid() and one.pid != os.getpid()]


def _writes_to(pid: int, pipe: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(f"/proc/{pid}/fd/1"), pipe)
    except OSError:
        return False
