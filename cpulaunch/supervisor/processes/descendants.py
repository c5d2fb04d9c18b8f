"""Keep track of every descendant of the launcher, and of the worker that each belongs to."""

import os
import signal
import time
from collections.abc import Mapping

from cpulaunch.core.supervision import SlotId
from cpulaunch.host import processes
from cpulaunch.host.processes import Process
from cpulaunch.linux import signals
from cpulaunch.planning.variables import RANK
from cpulaunch.supervisor.processes.guard import Guard

_FRESH_FOR = 0.02


class Descendants:
    """Maps processes to workers. It reads each process once, so a refresh costs little more than listing /proc."""

    def __init__(self) -> None:
        # The end of PID 1 takes the whole namespace with it.
        self._guard = Guard() if os.getpid() != 1 else None
        # The guard, and what a shell started before it exec'd the launcher, such as the `tee` of `> >(tee log)`.
        self._other_children = processes.children()
        self._refreshed = 0.0
        self._unrelated: set[int] = set()
        self._sessions: dict[int, SlotId] = {}
        self._slots_by_rank: dict[str, SlotId] = {}
        self._members: dict[int, tuple[Process, SlotId]] = {}
        self._pids: dict[SlotId, list[int]] = {}

    def add_worker(self, pid: int, key: SlotId, rank: int, own_session: bool) -> None:
        self._slots_by_rank[str(rank)] = key
        self._unrelated.discard(pid)
        self._drop(pid)  # An earlier process may have had this pid.
        found = processes.process(pid) if processes.can_be_listed() else None
        if found:
            self._add(found, key)
        if own_session:
            self._sessions[pid] = key
        if self._guard and own_session:
            self._guard.protect(pid)
        elif self._guard and found:
            self._guard.protect(pid, found.started)

    def _add(self, found: Process, key: SlotId) -> None:
        self._members[found.pid] = found, key
        self._pids.setdefault(key, []).append(found.pid)

    def reaped(self, pid: int) -> None:
        self._other_children.discard(pid)
        if not (pid in self._sessions and signals.send(-pid, 0)):
            self._drop(pid)

    def replace_guard(self, ended: int, was_killed: bool) -> str | None:
        """If the process that has ended is the guard, start another. Return why there is none now, if so."""
        if self._guard is None or ended != self._guard.pid:
            return None
        if not was_killed:
            return "it failed"  # So would the next.
        try:
            self._guard.restart()
        except OSError as error:
            return f"it was killed, and no other can be started ({error.strerror})"
        self._other_children.add(self._guard.pid)
        return None

    def _drop(self, pid: int) -> None:
        self._sessions.pop(pid, None)
        if pid in self._members:
            _, key = self._members.pop(pid)
            self._pids[key].remove(pid)
            if not self._pids[key]:
                del self._pids[key]
        if self._guard:
            self._guard.forget(pid)

    def refresh(self) -> Mapping[int, SlotId]:
        """Return the slot of each descendant, by pid."""
        present = processes.pids()
        self._refreshed = time.monotonic()
        self._unrelated &= present
        if not present:
            return {}
        for pid in (self._members.keys() | self._sessions.keys()) - present:
            self.reaped(pid)
        unseen = (processes.process(pid) for pid in present - self._unrelated - self._members.keys())
        for found in sorted(filter(None, unseen), key=lambda found: (found.started, found.pid)):
            if (key := self._slot_of(found)) is not None:
                self._add(found, key)
                if self._guard:
                    self._guard.protect(found.pid, found.started)
            elif found.parent in (0, os.getpid()) or found.parent in self._unrelated:
                self._unrelated.add(found.pid)
        return {pid: key for pid, (_, key) in self._members.items() if pid in present}

    def refresh_if_stale(self) -> None:
        """Refresh, unless that was done a moment ago, as when hundreds of workers are stopped in one go."""
        if time.monotonic() > self._refreshed + _FRESH_FOR:
            self.refresh()

    def _slot_of(self, found: Process) -> SlotId | None:
        if found.parent in self._members:
            return self._members[found.parent][1]
        if found.parent != os.getpid() or found.pid in self._other_children:
            return None
        if found.session in self._sessions:
            return self._sessions[found.session]
        # A daemon that left its session and lost its parent still has its worker's variables.
        return self._slots_by_rank.get(processes.environment(found.pid).get(RANK, ""))

    def pids_of(self, key: SlotId) -> list[int]:
        """List a worker's processes as of the last refresh, oldest first."""
        return list(self._pids.get(key, ()))

    def members_of(self, key: SlotId) -> list[Process]:
        """Return a worker's living processes as they are now, among those known at the last refresh."""
        members = []
        for pid in self.pids_of(key):
            now = processes.process(pid)
            if now and not now.zombie and now.started == self._members[pid][0].started:
                members.append(now)
        return members

    def kill(self, key: SlotId) -> None:
        self.refresh_if_stale()
        for leader in [leader for leader, owner in self._sessions.items() if owner == key]:
            signals.send(-leader, signal.SIGKILL)
        for member in self.members_of(key):
            signals.send(member.pid, signal.SIGKILL)

    def survivors(self) -> list[int]:
        """List all living descendants afresh. Without /proc, list the workers' process groups, as negative ids."""
        if not processes.can_be_listed():
            return [-leader for leader in self._sessions if signals.send(-leader, 0)]
        roots = processes.children() - self._other_children
        if not roots:
            return []
        return [found.pid for found in processes.with_descendants(roots, processes.table())]

    def close(self, all_ended: bool) -> None:
        if self._guard:
            self._guard.dismiss(all_ended)
