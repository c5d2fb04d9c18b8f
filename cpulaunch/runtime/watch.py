"""Find threads outside their worker's CPUs, and put them back."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Worker
from cpulaunch.host import processes

# A thread that starts during one pass may inherit the old mask, so passes repeat until one finds nothing new.
_REPIN_PASSES = 5


class Stray(NamedTuple):
    """A thread that may run outside its worker's CPUs."""

    rank: int
    pid: int
    thread: int
    cpus: CpuSet

    @property
    def name(self) -> str:
        return processes.thread_name(self.pid, self.thread)


def strays(members: Mapping[int, int], workers: Sequence[Worker]) -> Iterator[Stray]:
    """Check every thread of `members`, which maps pids to ranks. A narrower mask is the worker's own business."""
    for pid, rank in members.items():
        if rank >= len(workers):
            continue
        cpus = workers[rank].cpus
        for thread in processes.threads(pid):
            try:
                mask = os.sched_getaffinity(thread)
            except OSError:
                continue
            if not mask <= cpus and not _is_exempt(pid):
                yield Stray(rank, pid, thread, CpuSet(mask))


def _is_exempt(pid: int) -> bool:
    """A zombie runs nowhere. The backend, or a fork of the launcher that will become it, is about to pin itself."""
    command = processes.read(pid, "cmdline")
    names = map(os.path.basename, command.split(b"\0")[:2])
    return command in (b"", processes.read(os.getpid(), "cmdline")) or not {b"numactl", b"taskset"}.isdisjoint(names)


def pin(thread: int, cpus: CpuSet) -> bool:
    """Return False if the kernel refuses. A thread that has ended needs no pinning."""
    try:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpus)
    except OSError:
        return False
    return True


def pin_process(pid: int, cpus: CpuSet) -> bool:
    """Pin every thread of a process. Return whether the kernel took them all."""
    done: set[int] = set()
    accepted = True
    for _ in range(_REPIN_PASSES):
        fresh = set(processes.threads(pid) or [pid]) - done
        for thread in fresh:
            accepted &= pin(thread, cpus)
        if not fresh:
            break
        done |= fresh
    return accepted
