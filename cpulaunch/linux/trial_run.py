"""Try something in a short-lived child, whose output never reaches the user."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host import executables
from cpulaunch.linux import signals
from cpulaunch.linux.loop import EVENT_READ, is_ready

_TIMEOUT = 5.0
_OUTPUT_LIMIT = 1 << 16


class TrialRun:
    """A child that has been started. Several can run at once."""

    def __init__(self, start: Callable[[int], int]) -> None:
        self._reader, writer = os.pipe()
        try:
            self._pid = start(writer)
        finally:
            os.close(writer)

    def outcome(self) -> tuple[str | None, CpuSet]:
        """Wait for the child. Return its error message, or None if it succeeded, and its final affinity mask."""
        output, ended, silent = b"", False, False
        while not (ended or silent) and len(output) <= _OUTPUT_LIMIT:
            silent = not is_ready(self._reader, EVENT_READ, _TIMEOUT)
            if not silent:
                chunk = os.read(self._reader, _OUTPUT_LIMIT)
                output += chunk
                ended = not chunk
        os.close(self._reader)
        if not ended:
            signals.send(-self._pid, signal.SIGKILL)
        # A zombie keeps its mask, so the trial needs no program that can print one.
        os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        try:
            mask = CpuSet(os.sched_getaffinity(self._pid))
        except OSError:
            mask = CpuSet()
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if silent:
            return f"it gave no answer in {_TIMEOUT:g} s", mask
        if not status:
            return None, mask
        complaint = " ".join(output.decode(errors="replace").split())[:120]
        return complaint or f"it exited with status {status}", mask


def running(argv: Sequence[str], environ: Mapping[str, str]) -> TrialRun:
    """Start a trial run of a program."""

    def start(writer: int) -> int:
        descriptors = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)]
        program = executables.which(argv[0], environ) or argv[0]
        return os.posix_spawn(program, list(argv), environ, file_actions=descriptors, setpgroup=0)

    return TrialRun(start)


def calling(attempt: Callable[[], None]) -> TrialRun:
    """Start a trial run of a function that raises OSError on failure."""

    def start(writer: int) -> int:
        if pid := os.fork():
            return pid
        status = 1
        try:
            os.setpgid(0, 0)
            attempt()
            status = 0
        except OSError as error:
            os.write(writer, str(error.strerror).encode())
        finally:
            os._exit(status)

    return TrialRun(start)
