"""Run a process for a trial: keep the end of its output and its resource use, and stop its whole group."""

import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.linux import libc, signals

OUTPUT_LIMIT = 4 << 20


def module_command(module: str, argument: Path) -> list[str]:
    """Return the command that calls a module's `main`. With `-m`, a typing.py of the user's could replace Python's."""
    home = str(Path(__file__).parents[3])
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; from {module} import main; main()"
    return [sys.executable, "-c", code, str(argument)]


class Child:
    """A child runs in a session of its own, so that Ctrl-C reaches only the benchmark, which then stops the child."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        keep_stdout: bool,
        cpus: CpuSet | None = None,
        folder: str | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        def prepare() -> None:
            libc.die_with_parent(signal.SIGTERM)
            if cpus:
                os.sched_setaffinity(0, cpus)

        self._reader, writer = os.pipe()
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=writer if keep_stdout else subprocess.DEVNULL,
                stderr=writer,
                cwd=folder,
                env=environ,
                start_new_session=True,
                preexec_fn=prepare,
            )
        finally:
            os.close(writer)
        self.pid = self._process.pid
        self.began = self.ended = time.monotonic()
        self.status: int | None = None
        self.usage: resource.struct_rusage | None = None
        self._tail = bytearray()
        self._pipe_open = True

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace")

    def wait(self, seconds: float) -> bool:
        """Collect output for up to `seconds`, and return whether the process has ended."""
        deadline = time.monotonic() + seconds
        while self.status is None:
            left = max(0.0, deadline - time.monotonic())
            if self._pipe_open:
                self._read(left)
            else:
                time.sleep(min(left, 0.001))  # The pipe closes a moment before the process can be reaped.
            self._reap()
            if not left:
                break
        return self.status is not None

    def _read(self, seconds: float) -> bool:
        if not select.select([self._reader], [], [], seconds)[0]:
            return False
        data = os.read(self._reader, 1 << 20)
        self._pipe_open = bool(data)
        self._tail += data
        del self._tail[:-OUTPUT_LIMIT]
        return self._pipe_open

    def _reap(self) -> None:
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return
        self.ended = time.monotonic()
        signals.send(-self.pid, signal.SIGKILL)  # Whatever it left in its group; the zombie still holds the id.
        _, status, self.usage = os.wait4(self.pid, 0)
        code = self._process.returncode = os.waitstatus_to_exitcode(status)
        self.status = code if code >= 0 else 128 - code
        self._read(0)
        os.close(self._reader)

    def stop(self, grace: float) -> None:
        try:
            if self.status is None:
                signals.send(-self.pid, signal.SIGTERM)
                self.wait(grace)
        finally:
            if self.status is None:
                signals.send(-self.pid, signal.SIGKILL)
                self.wait(grace)
