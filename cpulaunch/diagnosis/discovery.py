"""Find the workers of running launches, or of any process tree."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note
from cpulaunch.diagnosis.findings import Subject
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host import processes
from cpulaunch.host.processes import Process
from cpulaunch.planning import variables
from cpulaunch.supervisor import control

_STATUS_TIMEOUT = 2.0


class Children(defaultdict[int, list[int]]):
    """Maps each pid to its children's. It is built once, so that listing a tree does not scan every process."""

    def __init__(self, everyone: Iterable[Process]) -> None:
        super().__init__(list)
        for one in sorted(everyone):
            self[one.parent].append(one.pid)

    def tree(self, pid: int) -> list[int]:
        found = [pid]
        for parent in found:  # grows as it is walked
            found += self[parent]
        return found


def find_subjects(pids: Sequence[int]) -> list[Subject]:
    """Return the workers under `pids`, or with none, every worker that cpulaunch started and this user can see."""
    everyone = [one for one in processes.table() if one.pid != os.getpid()]
    if not pids:
        return _workers(control.launches(), everyone)
    parents = {one.pid: one.parent for one in everyone}
    if missing := [pid for pid in pids if pid not in parents]:
        raise UsageError(f"there is no process {missing[0]}", "leave the pid out to list running launches")
    children = Children(everyone)
    trees = {pid: set(children.tree(pid)) for pid in pids}
    related = {parents[pid] for pid in pids}.union(*trees.values())
    ours = _workers(related.intersection(control.launches()), everyone)
    subjects = []
    for pid, tree in trees.items():
        subjects += [subject for subject in ours if subject.pid in tree] or _foreign(pid, children)
    return list(dict.fromkeys(subjects))


def _workers(launches: Iterable[int], everyone: Sequence[Process]) -> list[Subject]:
    supervised = {subject.pid: subject for pid in launches for subject in _supervised(pid)}
    launchers = {subject.launcher for subject in supervised.values()}
    # Without a supervisor to ask, a worker is known by variables that its parent does not share.
    identities = {one.pid: _worker_variables(one.pid) for one in everyone}
    found = dict(supervised)
    for one in everyone:
        identity = identities[one.pid]
        if identity and identity != identities.get(one.parent) and one.parent not in launchers:
            found[one.pid] = Subject(one.pid, rank=identity[0], planned_threads=identity[1])
    # For a worker that is itself a launcher, list its own workers instead.
    workers = (subject for pid, subject in found.items() if pid not in launchers)
    return sorted(workers, key=lambda subject: (subject.launcher or 0, subject.rank, subject.pid))


def _supervised(launcher: int) -> Iterator[Subject]:
    # One that does not answer, being suspended or another user's, is still found by its workers' variables.
    with contextlib.suppress(CpulaunchError):
        status = control.ask(launcher, {"ask": "status"}, _STATUS_TIMEOUT)
        for worker in (worker for worker in status["workers"] if worker["pid"]):
            cpus = CpuSet(worker["cpus"]) if status["backend"] != "none" else None
            yield Subject(worker["pid"], launcher, worker["rank"], cpus, worker["threads"], tuple(worker["processes"]))


def _worker_variables(pid: int) -> tuple[int, int, str] | None:
    environ = processes.environment(pid)
    try:
        return int(environ[variables.RANK]), int(environ[variables.THREADS]), environ[variables.CPUS]
    except (KeyError, ValueError):
        return None


def _foreign(pid: int, children: Children) -> list[Subject]:
    """Return a process that cpulaunch did not start, and as its workers the children where its tree first branches."""
    # Python's multiprocessing starts that helper beside the workers, as under uvicorn.
    own = [one for one in children[pid] if b"multiprocessing.resource_tracker" not in processes.read(one, "cmdline")]
    if len(own) < 2:
        return [Subject(pid, with_descendants=not own), *(_foreign(own[0], children) if own else ())]
    command = tuple(os.fsdecode(processes.read(pid, "cmdline")).rstrip("\0").split("\0"))
    return [Subject(one, with_descendants=one != pid, server_command=command) for one in (pid, *own)]


def launchers_findings(subjects: Iterable[Subject]) -> list[Note]:
    """Return what only the subjects' launchers can know, such as a worker that has stopped accepting."""
    findings = []
    for launcher in sorted({subject.launcher for subject in subjects if subject.launcher}):
        with contextlib.suppress(CpulaunchError):  # It answered a moment ago, and has ended since.
            status = control.ask(launcher, {"ask": "status"}, _STATUS_TIMEOUT)
            findings += [Note(**finding) for finding in status["findings"]]
    return findings
