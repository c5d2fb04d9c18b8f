"""Sample what running workers really do, for `cpulaunch ps`."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine
from cpulaunch.diagnosis import placement
from cpulaunch.diagnosis.discovery import Children
from cpulaunch.diagnosis.findings import Subject, Thread, Usage
from cpulaunch.host import memory, processes, sizes
from cpulaunch.host.cgroup import Cgroups, read_mounts
from cpulaunch.host.sysroot import Sysroot

_SAMPLES = 5
_INTERVAL = 0.5


def proportional_bytes(pids: Sequence[int]) -> int | None:
    """Return the processes' total PSS, or None if this user may not read the pages of one. It is slow."""
    is_hidden = any(not processes.read(pid, "maps") and processes.resident_bytes(pid) for pid in pids)
    return None if is_hidden else sizes.proportional(pids)


def _family(subject: Subject, children: Children) -> list[int]:
    tree = children.tree(subject.pid) if subject.with_descendants else [subject.pid]
    return list(dict.fromkeys([*tree, *subject.relatives]))


def _largest_pool(pids: Iterable[int], children: Children) -> int:
    """Count the children of one parent whose command lines differ only in numbers. A zombie has none."""
    commands = ((pid, processes.read(child, "cmdline").rstrip(b"\0 ")) for pid in pids for child in children[pid])
    return max(Counter((pid, re.sub(rb"\d+", b"", line)) for pid, line in commands if line).values(), default=0)


def sample(subjects: Sequence[Subject], machine: Machine) -> list[Usage]:
    """Watch all subjects over the same half second. Those that have ended are left out."""
    if not subjects:
        return []
    children, mounts = Children(processes.table()), read_mounts(Sysroot())
    families = {subject: _family(subject, children) for subject in subjects if processes.process(subject.pid)}
    cgroups = {subject: Cgroups(Sysroot(), subject.pid, mounts) for subject in families}
    throttling_before = {subject: cgroups[subject].throttling() for subject in families}
    seconds_before = {subject: sum(map(processes.cpu_seconds, members)) for subject, members in families.items()}
    began = time.monotonic()
    # A runnable thread wants a CPU whether or not it gets one, which CPU time cannot show.
    runnable: Counter[int] = Counter()
    for _ in range(_SAMPLES):
        time.sleep(_INTERVAL / _SAMPLES)
        for members in families.values():
            runnable.update(_runnable(members))
    elapsed = time.monotonic() - began

    usages = []
    for subject, members in families.items():
        threads = tuple(_threads(members, runnable))
        if not threads:
            continue
        spent = sum(map(processes.cpu_seconds, members)) - seconds_before[subject]
        earlier = throttling_before[subject]
        later = cgroups[subject].throttling()
        quota = cgroups[subject].quota()
        cpus = subject.planned_cpus or threads[0].cpus
        usages.append(
            Usage(
                subject=subject,
                command=os.fsdecode(processes.read(subject.pid, "cmdline")).replace("\0", " ").strip(),
                cpus=cpus,
                threads=threads,
                cpu_percent=max(0.0, 100 * spent / elapsed),
                memory=sum(map(processes.resident_bytes, members)),
                placement=placement.read(members, machine.memory_near(cpus)),
                throttled=later.throttled_periods - earlier.throttled_periods if later and earlier else 0,
                quota=quota[0] if quota else None,
                proportional_memory=proportional_bytes(members),
                memory_limit=memory.tightest(Sysroot(), cgroups[subject]),
                pool=_largest_pool(members, children),
            )
        )
    return usages


def _runnable(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        for thread in processes.threads(pid):
            stat = processes.read(pid, f"task/{thread}/stat")
            after_name = stat.rpartition(b") ")[2]  # The state comes first there.
            if after_name.startswith(b"R"):
                yield thread


def _threads(pids: Iterable[int], runnable: Counter[int]) -> Iterator[Thread]:
    for pid in pids:
        if pid == os.getpid():
            continue
        for thread in processes.threads(pid):
            with contextlib.suppress(OSError):
                cpus = CpuSet(os.sched_getaffinity(thread))
                busy = runnable[thread] > _SAMPLES / 2
                yield Thread(thread, processes.thread_name(pid, thread), cpus, busy)
