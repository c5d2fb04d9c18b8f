"""Set the CPUs that running threads may use."""

import contextlib
import os

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host import processes

# A thread that starts during one pass may inherit the old mask, so passes repeat until one finds nothing new.
_REPIN_PASSES = 5


def pin(thread: int, cpus: CpuSet) -> bool:
    """Pin one thread, and return False if the kernel refuses. A thread that has ended counts as pinned."""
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
