"""`--confine watch`: find threads that have left their worker's CPUs, and put them back."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import counted
from cpulaunch.host import processes
from cpulaunch.jobs.job import Job
from cpulaunch.linux import affinity
from cpulaunch.supervisor.replanning import CurrentPlan

_MAX_WARNINGS = 32


class _Stray(NamedTuple):
    rank: int
    pid: int
    thread: int
    cpus: CpuSet


class Confinement:
    """Pins stray threads back, and warns once for each worker and thread name."""

    def __init__(self, current: CurrentPlan, console: Console) -> None:
        self._current = current
        self._console = console
        self._warned: set[tuple[int, str]] = set()
        self._oversized: set[int] = set()

    def enforce(self, ranks_by_pid: Mapping[int, int]) -> None:
        if self._current.prepared.settings.pinning.confine == "off":
            return
        strays: list[_Stray] = []
        for pid, rank in ranks_by_pid.items():
            job = self._current.jobs.get(rank)
            if job is not None and job.pinned:
                masks = _masks(pid)
                strays += _strays(job, pid, masks)
                self._check_pool(job, masks)
        # When the cpuset changes the kernel moves threads itself, and that is no fault of theirs.
        if strays and not self._current.limits_have_changed():
            for stray in strays:
                self._bring_back(stray)

    def _check_pool(self, job: Job, masks: Mapping[int, set[int]]) -> None:
        """Warn of a pool that is sized for the host, but fits inside a quota's wide mask."""
        places = {frozenset(mask) for mask in masks.values() if mask < job.worker.cpus}
        if len(places) > job.worker.threads and job.rank not in self._oversized:
            self._oversized.add(job.rank)
            planned = counted(job.worker.threads, "thread")
            message = (
                f"worker {job.rank} has {planned} planned, "
                f"but has pinned threads to {len(places)} different sets of CPUs"
            )
            self._console.warn(f"{message}; {self._sizing_remedy()}", "pool-too-large", job.rank)

    def _sizing_remedy(self) -> str:
        if self._current.prepared.settings.environment.hide_other_cpus:
            return "set that library's thread count"
        return "add --hide-other-cpus, or set that library's thread count"

    def _bring_back(self, stray: _Stray) -> None:
        cpus, name = self._current.jobs[stray.rank].worker.cpus, processes.thread_name(stray.pid, stray.thread)
        outcome = "pinned it back" if affinity.pin(stray.thread, cpus) else "the kernel refuses to pin it back"
        kind = stray.rank, name.rstrip("0123456789")
        if name and kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            self._console.warn(
                f"thread {name!r} of worker {stray.rank} left CPUs {cpus} for {stray.cpus}; {outcome}; "
                f"{self._sizing_remedy()}, or use --confine fence",
                "thread-outside-mask",
                stray.rank,
            )


def _masks(pid: int) -> dict[int, set[int]]:
    masks = {}
    for thread in processes.threads(pid):
        with contextlib.suppress(OSError):  # It has ended.
            masks[thread] = os.sched_getaffinity(thread)
    return masks


def _strays(job: Job, pid: int, masks: Mapping[int, set[int]]) -> Iterator[_Stray]:
    """Yield the threads that may run outside the worker's CPUs. A narrower mask is allowed."""
    for thread, mask in masks.items():
        if not mask <= job.worker.cpus and not _is_exempt(pid):
            yield _Stray(job.rank, pid, thread, CpuSet(mask))


def _is_exempt(pid: int) -> bool:
    """Return whether a process is a zombie, or is about to pin itself: the backend, or the fork that execs it."""
    command = processes.read(pid, "cmdline")
    if command in (b"", processes.read(os.getpid(), "cmdline")):
        return True
    return any(os.path.basename(word) in (b"numactl", b"taskset") for word in command.split(b"\0")[:2])
