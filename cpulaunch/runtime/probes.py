"""Try something in a short-lived child, whose output never reaches the user."""

import os
import select
import signal
from collections.abc import Callable, Mapping, Sequence

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host import executables
from cpulaunch.runtime import signals

_TIMEOUT = 5.0
_OUTPUT_LIMIT = 1 << 16


class Probe:
    """A child that has been started. Several can run at once."""

    def __init__(self, start: Callable[[int], int]) -> None:
        self._reader, writer = os.pipe()
        try:
            self._pid = start(writer)
        finally:
            os.close(writer)

    def outcome(self) -> tuple[str | None, CpuSet]:
        """Wait for the child, and return its complaint, if it failed, and its final mask."""
        output, poller = b"", select.poll()
        poller.register(self._reader)
        while (heard := poller.poll(_TIMEOUT * 1000)) and (chunk := os.read(self._reader, _OUTPUT_LIMIT)):
            output += chunk
            if len(output) > _OUTPUT_LIMIT:
                break
        os.close(self._reader)
        if not heard or chunk:
            signals.send(-self._pid, signal.SIGKILL)
        # A zombie keeps its mask, so the probe needs no program that can print one.
        os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        try:
            mask = CpuSet(os.sched_getaffinity(self._pid))
        except OSError:
            mask = CpuSet()
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if not heard:
            return f"it gave no answer in {_TIMEOUT:g} s", mask
        complaint = " ".join(output.decode(errors="replace").split())[:120]
        return (complaint or f"it exited with status {status}") if status else None, mask


def running(argv: Sequence[str], environ: Mapping[str, str]) -> Probe:
    """Probe with a program."""

    def start(writer: int) -> int:
        descriptors = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)]
        program = executables.which(argv[0], environ) or argv[0]
        return os.posix_spawn(program, list(argv), environ, file_actions=descriptors, setpgroup=0)

    return Probe(start)


def calling(attempt: Callable[[], None]) -> Probe:
    """Probe with a function that raises OSError on failure."""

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

    return Probe(start)
