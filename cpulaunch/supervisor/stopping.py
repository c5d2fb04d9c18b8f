"""Decide which of a worker's processes hear of a stop, and when.

A server must be free to drain while its helpers still run, so the signal goes to the worker's own process. It goes
further only past a process that will not pass it on. Once all who were told have ended, whoever is left is next.
"""

import os
import signal
from collections.abc import Sequence

from cpulaunch.host import processes
from cpulaunch.host.processes import Process
from cpulaunch.linux import signals

_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "mksh", "zsh"}


def is_shell(argv: Sequence[str]) -> bool:
    """A script's process shows its interpreter first."""
    words = [os.path.basename(word).removeprefix("-") for word in argv[:2]]
    if words[:1] == ["busybox"]:
        words.pop(0)
    return bool(words) and words[0] in _SHELLS


class Stop:
    """The stop of one worker."""

    def __init__(self) -> None:
        self.told: set[int] = set()
        self._awaited: set[int] = set()

    def tell(self, pid: int, number: int, members: Sequence[Process]) -> None:
        """Signal a process, and those of its children to whom it will not pass the signal."""
        ignores = number in processes.ignored_signals(pid)
        children = [member.pid for member in members if member.parent == pid]
        if ignores:
            unreached = dict.fromkeys(children, number)
        elif is_shell(processes.arguments(pid)):
            unreached = _unreached_behind_shell(pid, children, number)
        else:
            unreached = {}
        signals.send(pid, number)
        self.told.add(pid)
        if not ignores:
            self._awaited.add(pid)
        for child, its_signal in unreached.items():
            self.tell(child, its_signal, members)

    def tell_again(self, number: int, members: Sequence[Process]) -> None:
        for member in members:
            if member.pid in self.told:
                signals.send(member.pid, number)

    def go_on(self, members: Sequence[Process]) -> None:
        """If all who were told have ended, tell their orphans. TERM is the one that a background job obeys."""
        living = {member.pid for member in members}
        if self._awaited.isdisjoint(living):
            for member in members:
                if member.parent not in living and member.pid not in self.told:
                    self.tell(member.pid, signal.SIGTERM, members)


def _unreached_behind_shell(shell: int, children: list[int], number: int) -> dict[int, int]:
    """A shell runs no trap while it waits for a command. It can pass a signal only to a background job, with `kill`."""
    commands = [child for child in children if not _is_background_job(child, shell)]
    if commands:
        return dict.fromkeys(commands, number)
    if number in processes.caught_signals(shell) and not _mentions_kill(shell):
        return dict.fromkeys(children, signal.SIGTERM)
    return {}


def _mentions_kill(shell: int) -> bool:
    """Look in the shell's arguments, and in its script, which it keeps open as descriptor 255 (bash) or 10."""
    texts = [processes.read(shell, "cmdline")]
    for name in "fd/255", "fd/10":
        if os.path.isfile(f"/proc/{shell}/{name}"):
            texts.append(processes.read(shell, name))
    return any(b"kill" in text for text in texts)


def _is_background_job(child: int, shell: int) -> bool:
    """A shell starts such a job with INT and QUIT ignored, which it may have undone, and with /dev/null as stdin."""
    newly_ignored = processes.ignored_signals(child) - processes.ignored_signals(os.getpid())
    if signal.SIGQUIT in newly_ignored:
        return True
    stdin = processes.stdin(child)
    return stdin[0] == os.devnull and stdin != processes.stdin(shell)
