"""`--confine watch`: find threads that have left their worker's CPUs, and put them back."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host import processes
from cpulaunch.linux import affinity
from cpulaunch.supervisor.replanning import CurrentPlan

_MAX_WARNINGS = 32


class _Stray(NamedTuple):
    rank: int
    pid: int
    thread: int
    cpus: CpuSet


class Confinement:
    """Warns once for each worker and thread name."""

    def __init__(self, current: CurrentPlan, console: Console) -> None:
        self._current = current
        self._console = console
        self._warned: set[tuple[int, str]] = set()

    def enforce(self, ranks_by_pid: Mapping[int, int]) -> None:
        if self._current.prepared.settings.pinning.confine == "off":
            return
        strays = list(self._strays(ranks_by_pid))
        # When the cpuset changes the kernel moves threads itself, and that is no fault of theirs.
        if strays and not self._current.limits_have_changed():
            for stray in strays:
                self._bring_back(stray)

    def _strays(self, ranks_by_pid: Mapping[int, int]) -> Iterator[_Stray]:
        """A narrower mask is the worker's own business."""
        for pid, rank in ranks_by_pid.items():
            job = self._current.jobs.get(rank)
            if job is None or not job.pinned:
                continue
            for thread in processes.threads(pid):
                try:
                    mask = os.sched_getaffinity(thread)
                except OSError:
                    continue  # It has ended.
                if not mask <= job.worker.cpus and not _is_exempt(pid):
                    yield _Stray(rank, pid, thread, CpuSet(mask))

    def _bring_back(self, stray: _Stray) -> None:
        cpus, name = self._current.jobs[stray.rank].worker.cpus, processes.thread_name(stray.pid, stray.thread)
        outcome = "pinned it back" if affinity.pin(stray.thread, cpus) else "the kernel refuses to pin it back"
        kind = stray.rank, name.rstrip("0123456789")
        if name and kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            self._console.warn(
                f"thread {name!r} of worker {stray.rank} left CPUs {cpus} for {stray.cpus}; {outcome}; "
                "set that library's thread count, or use --confine fence",
                "thread-outside-mask",
                stray.rank,
            )


def _is_exempt(pid: int) -> bool:
    """A zombie runs nowhere. The backend, or a fork of the launcher that will become it, is about to pin itself."""
    command = processes.read(pid, "cmdline")
    if command in (b"", processes.read(os.getpid(), "cmdline")):
        return True
    return any(os.path.basename(word) in (b"numactl", b"taskset") for word in command.split(b"\0")[:2])
