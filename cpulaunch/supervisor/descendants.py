"""Keep track of every descendant of the launcher, and of the worker that each belongs to."""

import os
from collections.abc import Mapping

from cpulaunch.host import processes
from cpulaunch.host.processes import Process
from cpulaunch.linux import signals
from cpulaunch.planning.variables import RANK
from cpulaunch.supervisor.guard import Guard


class Descendants:
    """Looks at each process of the machine once, so that a refresh costs little more than listing /proc."""

    def __init__(self) -> None:
        # The end of PID 1 takes the whole namespace with it.
        self._guard = Guard() if os.getpid() != 1 else None
        # The guard, and what a shell started before it exec'd the launcher, such as the `tee` of `> >(tee log)`.
        self._bystanders = processes.children()
        self._strangers: set[int] = set()
        self._sessions: dict[int, int] = {}
        self._ranks_by_variable: dict[str, int] = {}
        self._members: dict[int, tuple[Process, int]] = {}

    def born(self, pid: int, rank: int, own_session: bool) -> None:
        """Record a new worker."""
        self._ranks_by_variable[str(rank)] = rank
        self._strangers.discard(pid)
        if found := processes.process(pid):
            self._members[pid] = found, rank
        if own_session:
            self._sessions[pid] = rank
        if self._guard and own_session:
            self._guard.protect(pid)
        elif self._guard and found:
            self._guard.protect(pid, found.started)

    def reaped(self, pid: int) -> None:
        self._bystanders.discard(pid)
        if not (pid in self._sessions and signals.send(-pid, 0)):
            self._drop(pid)

    def _drop(self, pid: int) -> None:
        self._sessions.pop(pid, None)
        if self._members.pop(pid, None) and self._guard:
            self._guard.forget(pid)

    def refresh(self) -> Mapping[int, int]:
        """Return the rank of each descendant, by pid."""
        present = processes.pids()
        self._strangers &= present
        if not present:  # There is no /proc, so only the workers themselves are known.
            return {pid: rank for pid, (_, rank) in self._members.items()}
        for pid in self._members.keys() - present:
            self.reaped(pid)
        unseen = (processes.process(pid) for pid in present - self._strangers - self._members.keys())
        for found in sorted(filter(None, unseen), key=lambda found: (found.started, found.pid)):
            if (rank := self._rank_of(found)) is not None:
                self._members[found.pid] = found, rank
                if self._guard:
                    self._guard.protect(found.pid, found.started)
            elif found.parent in (0, os.getpid()) or found.parent in self._strangers:
                self._strangers.add(found.pid)
        return {pid: rank for pid, (_, rank) in self._members.items() if pid in present}

    def _rank_of(self, found: Process) -> int | None:
        if found.parent in self._members:
            return self._members[found.parent][1]
        if found.parent != os.getpid() or found.pid in self._bystanders:
            return None
        if found.session in self._sessions:
            return self._sessions[found.session]
        # A daemon that left its session and lost its parent still has its worker's variables.
        return self._ranks_by_variable.get(processes.environment(found.pid).get(RANK, ""))

    def pids_of(self, rank: int) -> list[int]:
        """List a worker's processes as of the last refresh."""
        return [pid for pid, (_, owner) in self._members.items() if owner == rank]

    def signal_rank(self, rank: int, number: int) -> None:
        for pid in [pid for pid, owner in self.refresh().items() if owner == rank]:
            now = processes.process(pid)
            if now and now.started == self._members[pid][0].started:
                signals.send(pid, number)

    def survivors(self) -> list[int]:
        """List all living descendants afresh, whether or not a worker is known for them."""
        roots = processes.children() - self._bystanders
        if not roots:
            return []
        return [found.pid for found in processes.with_descendants(roots, processes.table())]

    def close(self, all_ended: bool) -> None:
        if self._guard:
            self._guard.dismiss(all_ended)
