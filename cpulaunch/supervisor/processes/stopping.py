"""Decide which of a worker's processes hear of a stop, and when.

A server must be free to drain while its helpers still run. So the signal goes to the worker, and to the command that a
shell is waiting for. Any other descendant gets TERM when its parent ends, or when half the worker's time is up.
"""

import os
import signal
from collections.abc import Sequence

from cpulaunch.host import processes
from cpulaunch.host.processes import Process
from cpulaunch.linux import signals

_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"}


def is_shell(argv: Sequence[str]) -> bool:
    """Return whether a command line is a shell's. A script's process shows its interpreter first."""
    words = [os.path.basename(word).removeprefix("-") for word in argv[:2]]
    if words[:1] == ["busybox"]:
        words.pop(0)
    return bool(words) and words[0] in _SHELLS


class Stop:
    """The stop of one worker. At `halfway`, every descendant that has had no signal gets one."""

    def __init__(self, worker: int, number: int, members: Sequence[Process], halfway: float) -> None:
        self.signalled: set[int] = set()
        self._worker = worker
        self.halfway = halfway
        self._parents: dict[int, int] = {}  # as first seen, since an orphan gets a new one
        self._note_parents(members)
        self._signal(worker, number, members)

    def _note_parents(self, members: Sequence[Process]) -> None:
        """Record each new process's parent. A daemon, which has lost its own, counts as the worker's child."""
        living = {member.pid for member in members}
        for member in members:
            self._parents.setdefault(member.pid, member.parent if member.parent in living else self._worker)

    def _signal(self, pid: int, number: int, members: Sequence[Process]) -> None:
        """Signal a process, and if it is a shell, the command that it waits for: a shell passes no signal on."""
        children = [member.pid for member in members if member.parent == pid and member.pid not in self.signalled]
        commands = []
        if children and is_shell(processes.arguments(pid)):
            commands = [child for child in children if not _is_background_job(child, pid)]
        signals.send(pid, number)
        self.signalled.add(pid)
        for command in commands:
            self._signal(command, number, members)

    def signal_again(self, number: int, members: Sequence[Process]) -> None:
        for member in members:
            if member.pid in self.signalled:
                signals.send(member.pid, number)

    def go_on(self, members: Sequence[Process], now: float) -> None:
        """Send TERM, which even a background job obeys, to the descendants whose turn has come."""
        self._note_parents(members)
        living = {member.pid for member in members}
        for member in members:
            if member.pid not in self.signalled and (now >= self.halfway or self._parents[member.pid] not in living):
                self._signal(member.pid, signal.SIGTERM, members)


def _is_background_job(child: int, shell: int) -> bool:
    """Tell a job that was started with `&` by its ignored QUIT, or else by /dev/null as its stdin."""
    newly_ignored = processes.ignored_signals(child) - processes.ignored_signals(os.getpid())
    if signal.SIGQUIT in newly_ignored:
        return True
    stdin = processes.stdin(child)
    return stdin[0] == os.devnull and stdin != processes.stdin(shell)
