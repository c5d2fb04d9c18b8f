"""Find the workers of running launches, or of any process tree."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import psutil

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note
from cpulaunch.diagnosis.findings import Subject
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host import processes
from cpulaunch.planning import variables
from cpulaunch.supervisor import control

_STATUS_TIMEOUT = 2.0


def find_subjects(pids: Sequence[int]) -> list[Subject]:
    """Return the workers under `pids`, or with none, every worker that cpulaunch started and this user can see."""
    for pid in pids:
        if not psutil.pid_exists(pid):
            raise UsageError(f"there is no process {pid}", "leave the pid out to list running launches")
    below = {pid: {pid, *(child.pid for child in _children(pid, recursive=True))} for pid in pids}
    ours = _workers([pid for pid in control.launches() if not pids or _related(pid, below)])
    subjects = [subject for subject in ours if not pids or any(subject.pid in tree for tree in below.values())]
    for pid, tree in below.items():
        if not any(subject.pid in tree for subject in subjects):
            subjects += _foreign(pid)
    return list(dict.fromkeys(subjects))


def _children(pid: int, recursive: bool = False) -> list[psutil.Process]:
    try:
        return [child for child in psutil.Process(pid).children(recursive) if child.pid != os.getpid()]
    except psutil.Error:
        return []


def _related(launcher: int, trees: Mapping[int, set[int]]) -> bool:
    parents = (found.parent for pid in trees if (found := processes.process(pid)))
    return launcher in parents or any(launcher in tree for tree in trees.values())


def _workers(launches: Sequence[int]) -> list[Subject]:
    supervised = {subject.pid: subject for pid in launches for subject in _supervised(pid)}
    everyone = processes.table()
    launchers = {subject.launcher for subject in supervised.values()}
    # Without a supervisor to ask, a worker is known by variables that its parent does not share.
    marks = {one.pid: _mark(one.pid) for one in everyone if one.pid != os.getpid()}
    found = dict(supervised)
    for one in everyone:
        mark = marks.get(one.pid)
        if mark and mark != marks.get(one.parent) and one.parent not in launchers:
            found[one.pid] = Subject(one.pid, rank=mark[0], planned_threads=mark[1])
    # A worker that is itself a launcher is stood for by its own workers.
    workers = (subject for pid, subject in found.items() if pid not in launchers)
    return sorted(workers, key=lambda subject: (subject.launcher or 0, subject.rank, subject.pid))


def _supervised(launcher: int) -> Iterator[Subject]:
    # One that does not answer, being suspended or another user's, is still found by its workers' variables.
    with contextlib.suppress(CpulaunchError):
        status = control.ask(launcher, {"ask": "status"}, _STATUS_TIMEOUT)
        for worker in (worker for worker in status["workers"] if worker["pid"]):
            cpus = CpuSet(worker["cpus"]) if status["backend"] != "none" else None
            yield Subject(worker["pid"], launcher, worker["rank"], cpus, worker["threads"], tuple(worker["processes"]))


def _mark(pid: int) -> tuple[int, int, str] | None:
    environ = processes.environment(pid)
    try:
        return int(environ[variables.RANK]), int(environ[variables.THREADS]), environ[variables.CPUS]
    except (KeyError, ValueError):
        return None


def _worker_children(pid: int) -> list[psutil.Process]:
    """Leave out the helper that Python's multiprocessing starts beside the workers, as under uvicorn."""
    children = _children(pid)
    return [
        child for child in children if b"multiprocessing.resource_tracker" not in processes.read(child.pid, "cmdline")
    ]


def _foreign(pid: int) -> list[Subject]:
    """Take a server's workers to be the children at the first place where its tree branches."""
    masters = [pid]
    children = _worker_children(pid)
    while len(children) == 1:
        masters.append(children[0].pid)
        children = _worker_children(masters[-1])
    if not children:
        return [Subject(master, with_descendants=master == masters[-1]) for master in masters]
    return [Subject(master, with_descendants=False) for master in masters] + [Subject(child.pid) for child in children]


def launchers_findings(subjects: Iterable[Subject]) -> list[Note]:
    """Return what only the subjects' launchers can know, such as a worker that has stopped accepting."""
    findings = []
    for launcher in sorted({subject.launcher for subject in subjects if subject.launcher}):
        with contextlib.suppress(CpulaunchError):  # It answered a moment ago, and has ended since.
            status = control.ask(launcher, {"ask": "status"}, _STATUS_TIMEOUT)
            findings += [Note(**finding) for finding in status.get("findings", ())]
    return findings
