"""Sample what running workers really do, for `cpulaunch ps`."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import psutil

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.diagnosis.findings import Subject, Thread, Usage
from cpulaunch.host import processes
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot

_LOOKS = 5
_INTERVAL = 0.5


def tree(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def cpu_seconds(members: Iterable[psutil.Process]) -> float:
    total = 0.0
    for member in members:
        with contextlib.suppress(psutil.Error):
            times = member.cpu_times()
            total += times.user + times.system
    return total


def resident_bytes(members: Iterable[psutil.Process]) -> int:
    total = 0
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += member.memory_info().rss
    return total


def proportional_bytes(members: Iterable[psutil.Process]) -> int | None:
    """Sum the proportional set sizes, which divide each shared page among its users. None if one is hidden.

    The kernel walks the page tables for this, so do not ask often.
    """
    total = 0
    for member in members:
        try:
            total += member.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
        except (psutil.Error, OSError):
            return None
    return total


def _family(subject: Subject) -> list[psutil.Process]:
    members = tree(subject.pid)
    if not members:
        return []
    if not subject.with_descendants:
        members = members[:1]
    known = {member.pid for member in members}
    for pid in set(subject.relatives) - known:
        with contextlib.suppress(psutil.Error):
            members.append(psutil.Process(pid))
    return members


def sample(subjects: Sequence[Subject]) -> list[Usage]:
    """Watch all subjects over the same half second. Those that have ended are left out."""
    families = {subject: _family(subject) for subject in subjects}
    families = {subject: members for subject, members in families.items() if members}
    if not families:
        return []
    cgroups = {subject: Cgroups(Sysroot(), subject.pid) for subject in families}
    throttling_before = {subject: cgroups[subject].throttling() for subject in families}
    seconds_before = {subject: cpu_seconds(members) for subject, members in families.items()}
    began = time.monotonic()
    # A runnable thread wants a CPU whether or not it gets one, which CPU time cannot show.
    runnable: Counter[int] = Counter()
    for _ in range(_LOOKS):
        time.sleep(_INTERVAL / _LOOKS)
        for members in families.values():
            runnable.update(_runnable(members))
    elapsed = time.monotonic() - began

    usages = []
    for subject, members in families.items():
        threads = tuple(_threads(members, runnable))
        if not threads:
            continue
        spent = cpu_seconds(members) - seconds_before[subject]
        earlier = throttling_before[subject]
        later = cgroups[subject].throttling()
        quota = cgroups[subject].quota()
        usages.append(
            Usage(
                subject=subject,
                command=os.fsdecode(processes.read(subject.pid, "cmdline")).replace("\0", " ").strip(),
                cpus=subject.planned_cpus or threads[0].cpus,
                threads=threads,
                cpu_percent=max(0.0, 100 * spent / elapsed),
                memory=resident_bytes(members),
                memory_by_node=_memory_by_node(members),
                throttled=later.throttled_periods - earlier.throttled_periods if later and earlier else 0,
                quota=quota[0] if quota else None,
                proportional_memory=proportional_bytes(members),
            )
        )
    return usages


def _runnable(members: Iterable[psutil.Process]) -> Iterator[int]:
    for member in members:
        for thread in processes.threads(member.pid):
            stat = processes.read(member.pid, f"task/{thread}/stat")
            after_name = stat.rpartition(b") ")[2]  # The state comes first there.
            if after_name.startswith(b"R"):
                yield thread


def _threads(members: Iterable[psutil.Process], runnable: Counter[int]) -> Iterator[Thread]:
    for member in members:
        if member.pid == os.getpid():
            continue
        for thread in processes.threads(member.pid):
            with contextlib.suppress(OSError):
                cpus = CpuSet(os.sched_getaffinity(thread))
                busy = runnable[thread] > _LOOKS / 2
                yield Thread(thread, processes.thread_name(member.pid, thread), cpus, busy)


def _memory_by_node(members: Iterable[psutil.Process]) -> dict[int, int]:
    sizes: Counter[int] = Counter()
    for member in members:
        for line in processes.read(member.pid, "numa_maps").splitlines():
            if page_size := re.search(rb" kernelpagesize_kB=(\d+)$", line):
                for node, pages in re.findall(rb" N(\d+)=(\d+)", line):
                    sizes[int(node)] += int(pages) * int(page_size[1]) * 1024
    return dict(sorted(sizes.items()))
