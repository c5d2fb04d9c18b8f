"""Judge running workers: what `cpulaunch ps` finds wrong, and the remedy."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, Memory, Note, counted, mebibytes
from cpulaunch.diagnosis.placement import Placement, is_our_copy, path_to_mirror
from cpulaunch.planning.cores import cores_within

_NEARLY_FULL = 0.95
_HIDE = "a native program that counts the host's CPUs needs --hide-other-cpus"


class Subject(NamedTuple):
    """A subject is a process that `ps` examines. One that cpulaunch did not start has no rank and no plan."""

    pid: int
    launcher: int | None = None
    rank: int | None = None
    planned_cpus: CpuSet | None = None
    planned_threads: int | None = None
    relatives: tuple[int, ...] = ()  # its processes as its supervisor knows them, orphans included
    with_descendants: bool = True  # False for a server's master, whose children are subjects of their own
    server_command: tuple[str, ...] = ()  # of its master, or of itself if it is one


class Thread(NamedTuple):
    id: int
    name: str
    cpus: CpuSet
    busy: bool


class Usage(NamedTuple):
    """A usage holds the CPU and memory use of one subject while `ps` watched it."""

    subject: Subject
    command: str
    cpus: CpuSet
    threads: tuple[Thread, ...]
    cpu_percent: float
    memory: int  # resident sizes, summed
    placement: Placement
    throttled: int  # scheduler periods in which the quota paused its cgroup
    quota: float | None
    proportional_memory: int | None = None  # None where the kernel does not show it
    pool: int = 0  # the size of its largest pool of child processes with the same command
    memory_limit: Memory | None = None

    @property
    def busy(self) -> int:
        return sum(thread.busy for thread in self.threads)

    @property
    def strays(self) -> list[Thread]:
        return [thread for thread in self.threads if not thread.cpus <= self.cpus]

    @property
    def label(self) -> str:
        if self.subject.rank is None:
            return f"process {self.subject.pid}"
        return f"worker {self.subject.rank} (pid {self.subject.pid})"


def diagnose(usages: Sequence[Usage], machine: Machine) -> Iterator[Note]:
    """Yield a warning for each thing that slows these workers down."""
    for usage in usages:
        ours = usage.subject.rank is not None
        if strays := usage.strays:
            names = ", ".join(sorted({thread.name for thread in strays})[:3])
            where = CpuSet(cpu for thread in strays for cpu in thread.cpus) - usage.cpus
            which = f"{counted(len(strays), 'thread')} ({names})"
            message = f"{usage.label} has {which} on CPUs {where}, outside its own {usage.cpus}"
            hint = "use --confine watch or fence" if ours else "start it with cpulaunch --confine watch"
            yield Note("thread-outside-mask", message, f"{hint}; {_HIDE}", warning=True)
        if usage.busy > len(usage.cpus):
            message = f"{usage.label} has {usage.busy} busy threads on {counted(len(usage.cpus), 'CPU')}"
            hint = "lower the count that the program sets" if ours else "cpulaunch sizes the pools to the CPUs"
            yield Note("oversubscribed", message, f"{hint}; {_HIDE}", warning=True)
        planned = usage.subject.planned_threads
        # With --threads 1, a process for each CPU is right. Under a quota, the CPUs are not all the worker's to use.
        if planned and usage.pool > (room := planned if usage.quota else max(planned, len(usage.cpus))):
            message = f"{usage.label} has a pool of {usage.pool} processes, and room for {room}"
            hint = "give the program its pool size (--expand fills in {threads}), or add --hide-other-cpus"
            yield Note("too-many-processes", message, hint, warning=True)
    # An idle master has the CPUs of all its workers, and takes nothing from them.
    competing = [usage for usage in usages if usage.subject.with_descendants or usage.busy]
    yield from _overlaps(competing, machine)
    yield from _remote_files(usages)
    for memory in memory_limits(usages):
        yield from memory_findings(memory)
    if throttled := [usage for usage in usages if usage.throttled and usage.quota]:
        message = f"the CPU quota of {throttled[0].quota:g} paused {_listed(throttled)} while being watched"
        hint = "run no more busy threads than the quota, as cpulaunch does by default, or raise it"
        if any(usage.busy > (usage.subject.planned_threads or usage.busy) for usage in throttled):
            hint = f"{hint}; {_HIDE}"
        yield Note("throttled", message, hint, warning=True)


def _remote_files(usages: Sequence[Usage]) -> Iterator[Note]:
    for path in dict.fromkeys(path for usage in usages for path in usage.placement.remote_files):
        readers = [usage for usage in usages if path in usage.placement.remote_files]
        most = max(usage.placement.remote_files[path] for usage in readers)
        message = f"up to {mebibytes(most)} of {path!r} is on another node than {_listed(readers)}"
        hint = f"launch with --mirror {shlex.quote(path_to_mirror(path))}"
        if is_our_copy(path):
            hint = "the node was full, or another program has read that copy; delete it, and `cpulaunch reload`"
        yield Note("remote-weights", message, hint, warning=True)


def memory_findings(memory: Memory | None) -> Iterator[Note]:
    if memory and memory.used > _NEARLY_FULL * memory.limit:
        hint = "raise the limit, run fewer workers, or share libraries with --preload"
        yield Note("memory-nearly-full", f"memory is nearly full: {memory}", hint, warning=True)


def memory_limits(usages: Sequence[Usage]) -> list[Memory]:
    """List the distinct memory limits that apply to the workers."""
    return list({usage.memory_limit.source: usage.memory_limit for usage in usages if usage.memory_limit}.values())


def _overlaps(usages: Sequence[Usage], machine: Machine) -> Iterator[Note]:
    users = Counter(cpu for usage in usages for cpu in usage.cpus)
    shared = CpuSet(cpu for cpu, count in users.items() if count > 1)
    members = [usage for usage in usages if usage.cpus & shared]
    if not members:
        return
    busy = sum(usage.busy for usage in members)
    room = len({cpu for usage in members for cpu in usage.cpus})
    launches = {usage.subject.launcher or usage.subject.pid for usage in members}
    # One launch plans an overlap only if it has too few cores, or if a quota leaves its workers to roam.
    is_planned = len(launches) == 1 and all(usage.subject.planned_cpus for usage in members)
    cores = len(cores_within(machine, machine.allowed | CpuSet(users)))
    servers = {usage.subject.server_command for usage in members}
    if is_planned or sum(usage.subject.with_descendants for usage in usages) > cores:
        hint = "run fewer workers, so that each has a core"
    elif len(servers) == 1 and (server := servers.pop()):
        hint = _relaunch_hint(server, sum(usage.subject.with_descendants for usage in members))
    elif len(launches) > 1 and len({usage.command for usage in members}) > 1:
        hint = "start each command with `cpulaunch --ninstances N --ncores-per-instance K`, which takes free cores"
    else:
        hint = f"one `cpulaunch --ninstances {len(members)}` gives each its own cores"
    if not is_planned or sum(usage.subject.planned_threads or 1 for usage in members) > room:
        yield Note("overlap", f"{_listed(members)} share CPUs {shared}", hint, warning=True)
    if busy > room and all(usage.busy <= len(usage.cpus) for usage in members):
        message = f"together they have {busy} busy threads on {counted(room, 'CPU')}"
        yield Note("oversubscribed", message, "use fewer workers, or fewer threads in each", warning=True)


def _relaunch_hint(server_command: Sequence[str], workers: int) -> str:
    """Give the command that runs a server's workers under cpulaunch, each as a server of one worker."""
    launcher = f"cpulaunch --ninstances {workers} --"
    command, changes = re.subn(rf"(?<= )(--workers[ =]|-w ?){workers}(?= |$)", r"\g<1>1", shlex.join(server_command))
    if changes == 1:
        return f"run `{launcher} {command}` instead, which gives each its own cores"
    return f"set the server to one worker and put `{launcher}` before its command, which gives each its own cores"


def _listed(usages: Sequence[Usage]) -> str:
    labels = [usage.label for usage in usages[:3]]
    if len(usages) > 3:
        labels.append(f"{len(usages) - 3} more")
    if len(labels) == 1:
        return labels[0]
    return f"{', '.join(labels[:-1])} and {labels[-1]}"
