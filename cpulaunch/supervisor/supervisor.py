"""The supervisor: one thread and one loop that feed events to the lifecycle and carry out its actions."""

import signal
import time
from collections import deque
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import Phase
from cpulaunch.errors import CpulaunchError
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux import libc, signals
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals
from cpulaunch.serving.readiness import Ports
from cpulaunch.supervisor import control, lifecycle, sweep
from cpulaunch.supervisor.confinement import Confinement
from cpulaunch.supervisor.descendants import Descendants
from cpulaunch.supervisor.lifecycle import (
    Drained,
    Event,
    Exit,
    Exited,
    HungUp,
    PortShared,
    Replanned,
    Report,
    Send,
    Serving,
    Spawn,
    StopRequested,
    Tick,
)
from cpulaunch.supervisor.output import Output
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.requests import Requests
from cpulaunch.supervisor.workers import Workers

# The kernel announces neither a new cpuset nor a moved thread, so both are polled.
PATROL_INTERVAL = 1.0


class Outcome(NamedTuple):
    """How a supervised launch went."""

    status: int
    began: float  # when its first worker started, on the monotonic clock
    errors: tuple[Report, ...]


class Supervisor:
    """Runs one launch to its end."""

    def __init__(self, prepared: Prepared, caller: CallerSignals) -> None:
        """Claim the port, the logs and the descriptors. A refusal comes before any worker starts."""
        settings, ranks = prepared.settings, frozenset(prepared.started)
        self._caller = caller
        self._state = lifecycle.begin(settings.policy, ranks)
        self._events: deque[Event] = deque()
        self._errors: list[Report] = []
        self._loop = Loop()
        self._signals = libc.signalfd(signals.HANDLED)
        self._loop.watch(self._signals, self._on_signals)
        libc.adopt_orphans()
        self._output = Output(self._loop, settings.logging)
        self.console = self._output.console
        self._descendants = Descendants()
        self._workers = Workers(self._descendants, self._output, caller, settings.policy.signal_group)
        try:
            self._workers.make_room(settings, len(ranks))
            self._ports = Ports(prepared, self._loop, self.console, self._descendants)
            self._output.open_logs(ranks)
        except CpulaunchError:
            self._descendants.close(all_ended=True)
            raise
        self._current = CurrentPlan(prepared, self._descendants, self.console)
        self._confinement = Confinement(self._current, self.console)
        self._oom_kills = self._current.cgroups().oom_kills()
        self._requests = Requests(
            self._current, self._workers, self._descendants, self._ports, self._output, self._dispatch
        )
        try:
            control.Server(self._loop, lambda request, reply: self._requests.handle(request, reply, self._state))
        except OSError as error:
            self.console.warn(f"`cpulaunch scale` cannot reach this launch: no Unix socket ({error.strerror})")

    def run(self) -> Outcome:
        """Return once no descendant is left."""
        began = time.monotonic()
        try:
            self._supervise()
            sweep.end_leftovers(self._state, self._descendants, self._workers.told, self._loop, self._output)
            sweep.deliver_output(self._state, self._loop, self._output)
        finally:
            self._descendants.close(all_ended=self._state.finished)
        return Outcome(self._state.status, began, tuple(self._errors))

    def _supervise(self) -> None:
        next_patrol = time.monotonic() + PATROL_INTERVAL
        while not self._state.finished:
            now = time.monotonic()
            self._loop.wait(min(lifecycle.next_wake(self._state, now), self._ports.next_look(now), next_patrol) - now)
            self._output.resume()
            if self._output.reader_left and not self._state.stopping:
                self._dispatch(StopRequested(signal.SIGTERM, status=128 + signal.SIGPIPE))
            if time.monotonic() >= next_patrol:
                self._patrol()
                next_patrol = time.monotonic() + PATROL_INTERVAL
            self._look_at_ports()
            self._dispatch(Tick())
            self._requests.answer_if_done(self._state)

    def _dispatch(self, event: Event) -> None:
        if self._ports.steers and not self._state.drains:
            self._events.append(PortShared())
        self._events.append(event)
        while self._events:
            self._state, actions = lifecycle.step(self._state, self._events.popleft(), time.monotonic())
            self._ports.follow(self._state)
            for action in actions:
                if isinstance(action, Spawn):
                    self._spawn(action.rank, action.late)
                elif isinstance(action, Send):
                    self._events.extend(self._workers.stop(action.rank, action.signal))
                else:
                    self._report(action)

    def _report(self, report: Report) -> None:
        if report.error:
            self._errors.append(report)
            self.console.error(report.message)
        else:
            self.console.warn(report.message)

    def _look_at_ports(self) -> None:
        now = time.monotonic()
        self._ports.look(self._state, now)
        if serving := self._ports.ready(self._state, now):
            self._dispatch(Serving(serving))
        if drained := self._ports.drained(self._state, now):
            self._dispatch(Drained(drained))

    def _spawn(self, rank: int, late: bool) -> None:
        if late:
            self._follow_limits()  # numactl would refuse CPUs that were taken away a moment ago.
        job = self._current.jobs[rank]
        try:
            listener, variables = self._ports.admit(job)
            self._workers.start(job, listener, variables, alone=len(self._current.jobs) == 1)
        except OSError as error:
            cause = f"could not start: {error.strerror} (check the limits on processes, memory and open files)"
            self._events.append(Exited((Exit(rank, CpulaunchError.exit_code, cause),)))
            return
        if late:
            self.console.say(self._current.prepared.summary(job))

    def _on_signals(self) -> None:
        for number, from_terminal in signals.received(self._signals):
            ignored = number in self._caller.ignored
            if number == signal.SIGCHLD:
                self._reap()
            elif number == signal.SIGTSTP or (number in signals.SUSPENDING and from_terminal):
                if not ignored:
                    self._workers.suspend(number, from_terminal)
            elif number in signals.STOPPING and not ignored:
                informed = self._workers.on_terminal if from_terminal else frozenset()
                self._dispatch(StopRequested(number, informed))
            else:
                self._workers.relay(number, from_terminal)
                if number == signal.SIGHUP:
                    self._dispatch(HungUp())

    def _reap(self) -> None:
        exits = tuple(map(self._diagnosed, self._workers.reap(self._state.ranks(Phase.STOPPING))))
        if not exits:
            return
        for ending in exits:
            if advice := self._ports.ended(ending.rank, ending.status, self._state):
                self._report(Report(advice, error=True, rank=ending.rank))
        self._dispatch(Exited(exits))
        for ending in exits:
            slot = self._state.slots.get(ending.rank)
            if slot is None or slot.phase is Phase.WAITING:
                # What it left behind would hold its successor's port and cores.
                self._descendants.refresh()
                self._descendants.kill(ending.rank)

    def _diagnosed(self, ending: Exit) -> Exit:
        if ending.status == 128 + signal.SIGKILL and self._current.cgroups().oom_kills() > self._oom_kills:
            self._oom_kills += 1
            return ending._replace(cause="ran out of memory and was killed (raise the limit, or run fewer workers)")
        return ending

    def _patrol(self) -> None:
        self._reap()  # The last of a stopping group may have had another parent.
        if fault := self._ports.patrol(self._state, time.monotonic()):
            self._report(Report(fault, error=True))
            self._dispatch(StopRequested(signal.SIGTERM, status=CpulaunchError.exit_code))
        if not self._state.stopping:
            self._follow_limits()
            self._confinement.enforce(self._descendants.refresh())

    def _follow_limits(self) -> None:
        if not self._current.follow_limits():
            return
        for job in self._current.jobs.values():
            self.console.say(self._current.prepared.summary(job))
        wanted, misfits = self._state.wanted, self._current.outdated(self._workers.jobs, threads_only=True)
        if misfits and self._state.policy.restart == "always":
            self.console.say(f"restarting {counted(len(misfits), 'worker')} in turn, for the new thread counts")
            self._events.append(Replanned(wanted, misfits))
        elif misfits:
            self.console.warn(
                f"the thread count of {counted(len(misfits), 'running worker')} no longer fits and cannot change; "
                f"`cpulaunch scale {len(wanted)}` restarts them in turn, as --restart always would"
            )
