"""Follow a trial's peak memory, and where its mapped files lie, without slowing it."""

import contextlib
import os
import time

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine
from cpulaunch.diagnosis import placement, usage
from cpulaunch.host import processes

_PAUSE_FACTOR = 100  # times as long as the last reading took, which keeps the readings to 1% of one CPU
_STEADY = 0.02
_STEADY_SECONDS = 2.0


class PeakMemory:
    """This tracks a launch's peak memory. Each `update` reads RSS, and now and then PSS, which is slow to read."""

    def __init__(self, launcher: int, machine: Machine) -> None:
        self.remote_files: set[str] = set()
        self._machine = machine
        self.resident = 0
        self.proportional: int | None = None
        self._launcher = launcher
        self._read_at = 0.0
        self._pause = 0.0
        self._resident_then = 0

    def update(self) -> None:
        members = processes.tree(self._launcher, processes.table())[1:]
        resident = sum(map(processes.resident_bytes, members))
        self.resident = max(self.resident, resident)
        if not resident or not self._is_due(resident):
            return
        began = time.thread_time()
        if proportional := usage.proportional_bytes(members):
            self.proportional = max(self.proportional or 0, proportional)
        for pid in members if self._machine.has_several_nodes else ():
            with contextlib.suppress(OSError):  # It has ended.
                nodes = self._machine.memory_near(CpuSet(os.sched_getaffinity(pid)))
                self.remote_files.update(placement.read([pid], nodes).remote_files)
        self._pause = _PAUSE_FACTOR * (time.thread_time() - began)
        self._read_at = time.monotonic()
        self._resident_then = resident

    def _is_due(self, resident: int) -> bool:
        elapsed = time.monotonic() - self._read_at
        has_grown = resident > self._resident_then * (1 + _STEADY)
        # Even at a steady size, forked workers stop sharing the pages that they write to.
        return elapsed >= self._pause and (has_grown or elapsed >= _STEADY_SECONDS)
