"""The worker processes: start them, signal them, and be their one reaper."""

import os
import resource
import signal
import socket
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host import processes
from cpulaunch.jobs.job import LISTEN_FD, Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.jobs.spawn import Start, spawn
from cpulaunch.linux import signals
from cpulaunch.supervisor.descendants import Descendants
from cpulaunch.supervisor.lifecycle import Exit, Exited, describe
from cpulaunch.supervisor.output import Output
from cpulaunch.supervisor.stopping import Stop, is_shell

_SPARE_DESCRIPTORS = 64


class _Child(NamedTuple):
    pid: int
    job: Job
    # A lone worker on a terminal stays in the launcher's process group, where debuggers and prompts work.
    # Any other leads a session of its own, so that a key such as Ctrl-C reaches it once, through the launcher.
    on_terminal: bool


class Workers:
    """The running worker of each rank."""

    def __init__(
        self, descendants: Descendants, output: Output, caller: signals.CallerSignals, signal_group: bool
    ) -> None:
        self._descendants = descendants
        self._output = output
        self._caller = caller
        self._children: dict[int, _Child] = {}
        self._rank_of: dict[int, int] = {}
        self._lingering: dict[int, Exit] = {}
        self._signal_group = signal_group
        self._stops: dict[int, Stop] = {}
        self._group_signals: dict[int, int] = {}
        self._killed: set[int] = set()
        self.told: set[int] = set()  # what has outlived its worker, and has had its signal
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)

    @property
    def pids(self) -> dict[int, int]:
        return {rank: pid for pid, rank in self._rank_of.items()}

    @property
    def jobs(self) -> dict[int, Job]:
        """What each running worker was started with."""
        return {rank: child.job for rank, child in self._children.items()}

    @property
    def on_terminal(self) -> frozenset[int]:
        return frozenset(rank for rank, child in self._children.items() if child.on_terminal)

    def make_room(self, settings: Settings, count: int) -> None:
        """Raise the launcher's limit on open files as far as it goes. Refuse if `count` workers need more."""
        each = 0
        if settings.logging.captures_output:
            each += 2
        if settings.logging.log_dir is not None:
            each += 1
        if settings.serving.listen:
            each += 2
        needed = each * count + _SPARE_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if each and needed > hard != resource.RLIM_INFINITY:
            raise UsageError(
                f"{counted(count, 'worker')} need {needed} open files with these options, and the limit is {hard}",
                f"raise `ulimit -n`, or start at most {max(0, hard - _SPARE_DESCRIPTORS) // each}",
            )
        if soft != hard != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def start(self, job: Job, listener: socket.socket | None, variables: Mapping[str, str], alone: bool) -> None:
        """Start a worker. `listener` is the worker's from here on."""
        on_terminal = alone and os.isatty(0)
        descriptors = {LISTEN_FD: listener.detach()} if listener else {}
        try:
            if not alone:
                # Unlike a shell's own /dev/null it is open for writing too, which tells its background jobs apart.
                descriptors[0] = os.open(os.devnull, os.O_RDWR)
            self._output.connect(job.rank, on_terminal, descriptors)
            pid = spawn(job, self._caller, Start(descriptors, variables, not on_terminal, self._file_limit))
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)
        self._children[job.rank] = _Child(pid, job, on_terminal)
        self._rank_of[pid] = job.rank
        self._descendants.born(pid, job.rank, own_session=not on_terminal)

    def stop(self, rank: int, number: int) -> list[Exited]:
        """Signal a worker. One that cannot even be killed is given up, and returned as ended."""
        child = self._children.get(rank)
        if child is None:
            return []
        if number == signal.SIGKILL:
            self._killed.add(rank)
            self._descendants.kill(rank)
            self._signal_own_process(child, number)
        else:
            self._ask_to_stop(rank, child, number)
        if child.pid not in self._rank_of or not signals.is_out_of_reach(child.pid):
            return []
        if number != signal.SIGKILL:
            self._output.console.error(
                f"worker {rank} runs as another user, so it cannot be signalled; "
                "start cpulaunch as that user, or give it CAP_KILL"
            )
            return []
        del self._rank_of[child.pid]
        self._forget(rank)
        return [Exited((Exit(rank, CpulaunchError.exit_code, "cannot be killed, and is left running"),))]

    def _signal_own_process(self, child: _Child, number: int) -> None:
        if child.pid in self._rank_of:
            signals.send(child.pid, number)

    def _ask_to_stop(self, rank: int, child: _Child, number: int) -> None:
        blind = not processes.can_be_listed()
        to_group = self._signal_group or (blind and is_shell(child.job.command))
        # A worker that was forked a moment ago has no group yet.
        if to_group and not child.on_terminal and signals.send(-child.pid, number):
            self._group_signals[rank] = number
        elif blind:
            self._signal_own_process(child, number)
        else:
            self._descendants.refresh_if_stale()
            members = self._descendants.members_of(rank)
            if rank in self._stops:
                self._stops[rank].tell_again(number, members)
            else:
                self._stops[rank] = Stop()
                self._stops[rank].tell(child.pid, number, members)

    def relay(self, number: int, from_terminal: bool) -> None:
        """Pass a signal to the workers alone: their helpers would die of a USR1."""
        for pid, rank in self._rank_of.items():
            if not (from_terminal and self._children[rank].on_terminal):
                signals.send(pid, number)

    def suspend(self, number: int, from_terminal: bool) -> None:
        """Stop the workers and the launcher, and continue the workers when the launcher is continued."""
        children = [child for child in self._children.values() if not (from_terminal and child.on_terminal)]
        targets = [child.pid if child.on_terminal else -child.pid for child in children]
        for target in targets:
            signals.send(target, signal.SIGSTOP)  # TSTP does nothing to a session without a shell.
        signals.suspend_self(number, from_terminal)
        for target in targets:
            signals.send(target, signal.SIGCONT)

    def reap(self, stopping: AbstractSet[int]) -> list[Exit]:
        """Reap all that has ended. A worker that was told to stop counts as ended once its whole session has."""
        exits = []
        for pid, status in _ended_children():
            self._descendants.reaped(pid)
            if fault := self._descendants.replace_guard(pid, os.WIFSIGNALED(status)):
                self._output.console.warn(f"the guard has ended: {fault}; a KILL of the launcher could leave orphans")
            rank = self._rank_of.pop(pid, None)
            if rank is None:
                continue
            self._output.collect(rank)
            if rank in stopping and not self._children[rank].on_terminal:
                self._lingering[rank] = _exit(rank, status)
                # Those left in its group have not heard of the stop, or as background jobs ignore what they heard.
                if rank not in self._stops and self._group_signals.get(rank) != signal.SIGTERM:
                    signals.send(-pid, signal.SIGTERM)
            else:
                exits.append(_exit(rank, status))
        if self._lingering:
            self._descendants.refresh()
        for rank in list(self._lingering):
            if rank in self._killed or not self._lives_on(rank):
                exits.append(self._lingering.pop(rank))
        for ending in exits:
            self._forget(ending.rank)
        return exits

    def _lives_on(self, rank: int) -> bool:
        """Pass the stop on to what a worker has left, and tell whether any of that is still in its session."""
        leader, members = self._children[rank].pid, self._descendants.members_of(rank)
        if rank in self._stops:
            self._stops[rank].go_on(members)
        return any(member.session == leader for member in members) or signals.send(-leader, 0)

    def _forget(self, rank: int) -> None:
        del self._children[rank]
        self._killed.discard(rank)
        self._group_signals.pop(rank, None)
        if stop := self._stops.pop(rank, None):
            self.told = {pid for pid in self.told | stop.told if signals.send(pid, 0)}


def _ended_children() -> Iterator[tuple[int, int]]:
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended
    except ChildProcessError:
        return


def _exit(rank: int, wait_status: int) -> Exit:
    code = os.waitstatus_to_exitcode(wait_status)
    if code < 0:
        return Exit(rank, 128 - code, f"was killed by {describe(-code)}")
    return Exit(rank, code, f"exited with status {code}")
