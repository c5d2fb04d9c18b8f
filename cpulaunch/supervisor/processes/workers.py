"""The worker processes: start them, signal them, and be their one reaper."""

import contextlib
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from math import inf

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import SlotId
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.hook.protocol import LISTEN_FD
from cpulaunch.host import processes
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.jobs.spawn import Start
from cpulaunch.linux import signals
from cpulaunch.supervisor import systemd
from cpulaunch.supervisor.feeder import Feeder
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.processes.descendants import Descendants
from cpulaunch.supervisor.processes.stopping import Stop, is_shell
from cpulaunch.supervisor.processes.templates import Templates
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.rules.events import Exit, Exited, describe

_SPARE_DESCRIPTORS = 64
_NO_SLOT: SlotId = -1
_STOP_INTERVAL = 0.1  # The kernel does not announce the end of a grandchild.


class _Child:
    def __init__(self, pid: int, job: Job, on_terminal: bool) -> None:
        self.pid = pid
        self.job = job
        # A lone worker on a terminal stays in the launcher's process group, where debuggers and prompts work.
        # Any other leads a session of its own, so that a key such as Ctrl-C reaches it once, through the launcher.
        self.on_terminal = on_terminal
        self.stop: Stop | None = None
        self.group_signal: int | None = None
        self.killed = False
        self.cause: str | None = None  # of a kill by the launcher
        self.lacks_memory = False
        self.is_paused = False
        self.ending: Exit | None = None  # of its own process, while its descendants finish


class Workers:
    """The running worker of each slot."""

    def __init__(
        self,
        descendants: Descendants,
        output: Output,
        current: CurrentPlan,
        templates: Templates,
        feeder: Feeder | None,
    ) -> None:
        self._feeder = feeder
        self._descendants = descendants
        self._output = output
        self._current = current
        self._templates = templates
        self._children: dict[SlotId, _Child] = {}
        self._slot_of: dict[int, SlotId] = {}  # by the pid of each worker's own process, while that lives
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._oom_kills = current.cgroups().oom_kills()
        self._next_stop_look = 0.0
        self.signalled: set[int] = set()  # what has outlived its worker, and has had its signal

    def pid_of(self, key: SlotId) -> int | None:
        child = self._children.get(key)
        return child.pid if child and not child.ending else None

    def job_of(self, key: SlotId) -> Job | None:
        return self._children[key].job if key in self._children else None

    @property
    def jobs(self) -> dict[SlotId, Job]:
        """What each running worker was started with."""
        return {key: child.job for key, child in self._children.items()}

    @property
    def on_terminal(self) -> frozenset[SlotId]:
        return frozenset(key for key, child in self._children.items() if child.on_terminal)

    @property
    def paused(self) -> frozenset[SlotId]:
        return frozenset(key for key, child in self._children.items() if child.is_paused)

    def raise_file_limit(self, settings: Settings, count: int) -> None:
        """Raise the launcher's limit on open files as far as it goes. Refuse if `count` workers need more."""
        each = settings.descriptors_per_worker
        needed = each * count + _SPARE_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if each and needed > hard != resource.RLIM_INFINITY:
            raise UsageError(
                f"{counted(count, 'worker')} need {needed} open files with these options, and the limit is {hard}",
                f"raise `ulimit -n`, or start at most {max(0, hard - _SPARE_DESCRIPTORS) // each}",
            )
        self._output.most_pipes = (hard - needed) // 2  # The other half is for ports that the workers bind.
        if soft != hard != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def start(self, key: SlotId, job: Job, listener: socket.socket | None, variables: Mapping[str, str]) -> None:
        """Start a worker. `listener` is the worker's from here on."""
        alone = len(self._current.jobs) == 1
        # Behind a balancer, Ctrl-C must wait until the queue is empty.
        on_terminal = alone and os.isatty(0) and not (self._current.prepared.balancer or self._feeder)
        descriptors = {LISTEN_FD: listener.detach()} if listener else {}
        has_input = (alone or not os.isatty(0)) and not os.path.samestat(os.fstat(0), os.stat(os.devnull))
        reads_input = has_input and job.rank == min(self._current.jobs)
        with self._links(key, job, descriptors, on_terminal, reads_input) as start:
            pid = self._templates.start(job, start._replace(variables=variables, own_session=not on_terminal))
        self._children[key] = _Child(pid, job, on_terminal)
        self._slot_of[pid] = key
        self._descendants.add_worker(pid, key, job.rank, own_session=not on_terminal)

    def links_for_template(self, job: Job) -> contextlib.AbstractContextManager[Start]:
        """Give a template the same kind of streams as a worker, since Python chooses its buffering as it starts."""
        return self._links(_NO_SLOT, job, {}, on_terminal=False, reads_input=True)

    @contextlib.contextmanager
    def _links(
        self, key: SlotId, job: Job, descriptors: dict[int, int], on_terminal: bool, reads_input: bool
    ) -> Iterator[Start]:
        try:
            if self._feeder:
                self._connect_to_feeder(self._feeder, key, job.rank, descriptors)
            else:
                if not reads_input:
                    # Unlike a shell's own /dev/null it is open for writing too, which tells its background jobs apart.
                    descriptors[0] = os.open(os.devnull, os.O_RDWR)
                self._output.connect(key, job.rank, on_terminal, descriptors)
            yield Start(
                descriptors=descriptors,
                variables={},
                withheld=systemd.WITHHELD_FROM_WORKERS,
                own_session=False,
                file_limit=self._file_limit,
                log_format=self._current.prepared.settings.logging.log_format,
            )
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)

    def _connect_to_feeder(self, feeder: Feeder, key: SlotId, rank: int, descriptors: dict[int, int]) -> None:
        self._output.connect_stderr(key, rank, descriptors)
        if key != _NO_SLOT:
            feeder.connect(key, rank, descriptors)
            return
        # A template gets pipes too, but it must neither read a line nor print among the answers.
        descriptors[0], writer = os.pipe()
        os.close(writer)
        descriptors[1] = os.dup(descriptors[2])

    def kill_for(self, key: SlotId, cause: str, *, is_for_memory: bool = False) -> list[Exited]:
        """Kill a worker, whose end then counts as a failure."""
        child = self._children[key]
        if child.cause:
            return []
        child.cause, child.lacks_memory = cause, is_for_memory
        return self.stop(key, signal.SIGKILL, inf)

    def pause_only(self, keys: AbstractSet[SlotId]) -> None:
        """Stop these workers where they are, and let any others go on."""
        for key, child in self._children.items():
            if key in keys or child.is_paused:
                self._set_paused(key, key in keys)

    def _set_paused(self, key: SlotId, is_paused: bool) -> None:
        child = self._children[key]
        child.is_paused = is_paused
        for target in (*([] if child.on_terminal else [-child.pid]), *self._descendants.pids_of(key)):
            signals.send(target, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def stop(self, key: SlotId, number: int, deadline: float) -> list[Exited]:
        """Signal a worker that has until `deadline`. One that cannot even be killed is returned as ended."""
        child = self._children.get(key)
        if child is None:
            return []
        if number == signal.SIGKILL:
            child.killed = True
            self._descendants.kill(key)
            self._signal_own_process(child, number)
        else:
            self._ask_to_stop(key, child, number, deadline)
            if child.is_paused:
                self._set_paused(key, False)
        if child.ending or not signals.is_out_of_reach(child.pid):
            return []
        if number != signal.SIGKILL:
            message = f"worker {child.job.rank} runs as another user, so it cannot be signalled"
            self._output.console.error(
                f"{message}; start cpulaunch as that user, or give it CAP_KILL", rank=child.job.rank
            )
            return []
        del self._slot_of[child.pid]
        self._forget(key)
        return [Exited((Exit(key, CpulaunchError.exit_code, "cannot be killed, and is left running"),))]

    def _signal_own_process(self, child: _Child, number: int) -> None:
        if not child.ending:
            signals.send(child.pid, number)

    def _ask_to_stop(self, key: SlotId, child: _Child, number: int, deadline: float) -> None:
        blind = not processes.can_be_listed()
        to_group = self._current.prepared.settings.policy.signal_group or (blind and is_shell(child.job.command))
        # A worker that was forked a moment ago has no group yet.
        if to_group and not child.on_terminal and signals.send(-child.pid, number):
            child.group_signal = number
            return
        if blind:
            self._signal_own_process(child, number)
            return
        self._descendants.refresh_if_stale()
        members = self._descendants.members_of(key)
        if child.stop:
            child.stop.signal_again(number, members)
        else:
            now, grace = time.monotonic(), self._current.prepared.settings.policy.short_grace
            child.stop = Stop(
                child.pid, number, members, halfway=now + (grace if deadline == inf else deadline - now) / 2
            )

    def next_look(self, now: float) -> float:
        return now + _STOP_INTERVAL if any(child.stop for child in self._children.values()) else inf

    def pass_on_stops(self, stop_deadline: float | None) -> None:
        """Signal the descendants whose turn has come. The launch's own stop brings that of a replacement forward."""
        stops = {key: child.stop for key, child in self._children.items() if child.stop}
        if stops and time.monotonic() >= self._next_stop_look:
            self._descendants.refresh_if_stale()
            for key, stop in stops.items():
                if stop_deadline is not None and stop.halfway > stop_deadline:
                    stop.halfway = stop_deadline - self._current.prepared.settings.policy.short_grace / 2
                stop.go_on(self._descendants.members_of(key), time.monotonic())
            self._next_stop_look = time.monotonic() + _STOP_INTERVAL

    def relay(self, number: int, from_terminal: bool) -> None:
        """Pass a signal to each worker's own process. Its descendants might die of a USR1, so they get none."""
        for child in self._children.values():
            if not (from_terminal and child.on_terminal):
                self._signal_own_process(child, number)

    def suspend(self, number: int, from_terminal: bool) -> None:
        """Stop the workers and the launcher, and continue the workers when the launcher is continued."""
        children = [child for child in self._children.values() if not (from_terminal and child.on_terminal)]
        targets = [child.pid if child.on_terminal else -child.pid for child in children]
        for target in targets:
            signals.send(target, signal.SIGSTOP)  # TSTP does nothing to a session without a shell.
        signals.suspend_self(number, from_terminal)
        for target in targets:
            signals.send(target, signal.SIGCONT)

    def reap(self, stopping: AbstractSet[SlotId]) -> list[Exit]:
        """Reap all that has ended. A worker that was told to stop counts as ended once its whole session has."""
        for pid, status in _ended_children():
            self._descendants.reaped(pid)
            if fault := self._descendants.replace_guard(pid, os.WIFSIGNALED(status)):
                self._output.console.warn(
                    f"the guard process has ended: {fault}; if the launcher is killed, "
                    "the workers' processes may be left running"
                )
            if pid not in self._slot_of:
                self._templates.reaped(pid, _plain_cause(os.waitstatus_to_exitcode(status)))
                continue
            key = self._slot_of.pop(pid)
            child = self._children[key]
            child.ending = self._exit(key, status)
            self._output.collect(key)
            # Those left in its group have not heard of the stop, or as background jobs ignore what they heard.
            if key in stopping and not (child.on_terminal or child.stop or child.group_signal == signal.SIGTERM):
                signals.send(-pid, signal.SIGTERM)
        endings = [child.ending for child in self._children.values() if child.ending]
        if any(ending.slot in stopping for ending in endings):
            self._descendants.refresh()
        exits = [ending for ending in endings if ending.slot not in stopping or not self._lives_on(ending.slot)]
        for ending in exits:
            self._forget(ending.slot)
        return exits

    def _exit(self, key: SlotId, wait_status: int) -> Exit:
        code, child = os.waitstatus_to_exitcode(wait_status), self._children[key]
        status = code if code >= 0 else 128 - code
        if child.cause and code < 0:
            return Exit(key, status, child.cause, is_for_memory=child.lacks_memory)
        # A shell reports the kill of its command as a status.
        if (
            status == 128 + signal.SIGKILL
            and not child.killed
            and self._current.cgroups().oom_kills() > self._oom_kills
        ):
            self._oom_kills += 1
            cause = "ran out of memory and was killed (raise the limit, or run fewer workers)"
            return Exit(key, status, cause, is_for_memory=True)
        return Exit(key, status, _plain_cause(code))

    def _lives_on(self, key: SlotId) -> bool:
        """Pass the stop on to what a worker has left, and tell whether any of that is still in its session."""
        child, members = self._children[key], self._descendants.members_of(key)
        if child.killed or (child.on_terminal and not child.stop):
            return False
        if child.stop:
            child.stop.go_on(members, time.monotonic())
        session = os.getsid(0) if child.on_terminal else child.pid
        return any(member.session == session for member in members) or signals.send(-child.pid, 0)

    def _forget(self, key: SlotId) -> None:
        if stop := self._children.pop(key).stop:
            self.signalled = {pid for pid in self.signalled | stop.signalled if signals.send(pid, 0)}


def _plain_cause(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by {describe(-code)}"


def _ended_children() -> Iterator[tuple[int, int]]:
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not pid:
            return
        yield pid, status
