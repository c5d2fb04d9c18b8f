"""The supervisor: one thread and one loop that feed events to the lifecycle and carry out its actions."""

import os
import signal
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import LEAVING, Phase, SlotId
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.jobs.job import Prepared
from cpulaunch.linux import libc, signals
from cpulaunch.linux.loop import Loop
from cpulaunch.linux.signals import CallerSignals
from cpulaunch.serving.metrics.server import MetricsServer
from cpulaunch.serving.service import Service
from cpulaunch.supervisor import control
from cpulaunch.supervisor.changes import ChangeOrder, Changes
from cpulaunch.supervisor.confinement import Confinement
from cpulaunch.supervisor.feeder import MakeFeeder
from cpulaunch.supervisor.memory.loading import Loading
from cpulaunch.supervisor.memory.recycling import Recycling
from cpulaunch.supervisor.memory.room import Room
from cpulaunch.supervisor.mirror.mirror import Mirror
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.processes import sweep
from cpulaunch.supervisor.processes.descendants import Descendants
from cpulaunch.supervisor.processes.templates import Templates
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.releases import Releases
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.rules import events, lifecycle
from cpulaunch.supervisor.rules.events import Action, Event, Exit, Report
from cpulaunch.supervisor.status import Status
from cpulaunch.supervisor.systemd import Notifier

# The kernel announces neither a new cpuset nor a moved thread, so both are polled.
CHECK_INTERVAL = 1.0
# A wait that overruns by this much means that the launch was suspended or frozen.
_PAUSE = 1.0


class Outcome(NamedTuple):
    """How a supervised launch went."""

    status: int
    began: float  # when its first worker started, on the monotonic clock
    errors: tuple[Report, ...]
    fits: int | None = None  # the most workers that memory may hold, if it was too small


class Supervisor:
    """Runs one launch to its end."""

    def __init__(self, prepared: Prepared, caller: CallerSignals, make_feeder: MakeFeeder | None = None) -> None:
        """Open the ports and the logs, so that a refusal comes before any worker starts."""
        policy = prepared.settings.policy
        self._caller = caller
        serving = prepared.settings.serving
        self._state = lifecycle.begin(policy, frozenset(prepared.started), bool(serving.health or serving.request))
        self._events: deque[Event] = deque()
        self._errors: deque[Report] = deque(maxlen=16)
        self._loop = Loop()
        self._signals = libc.signalfd(signals.HANDLED - {signal.SIGIO})  # That one tells of new connections.
        self._loop.watch(self._signals, self._on_signals)
        self._output = Output(self._loop, prepared.settings.logging, len(prepared.started))
        self.console = self._output.console
        try:
            libc.adopt_orphans()
        except OSError:
            if os.getpid() != 1:  # That adopts them anyway.
                self.console.warn("this kernel has no subreaper, so a daemon may outlive the launch; run as PID 1")
        self._descendants = Descendants()
        self._current = CurrentPlan(prepared, self._descendants.refresh, self.console)
        self._templates = Templates(self._current, self._loop, self.console, caller)
        self._releases = Releases(self._current)
        self._held: frozenset[int] = frozenset()
        self._feeder = make_feeder(self._loop, self._output) if make_feeder else None
        self._workers = Workers(self._descendants, self._output, self._current, self._templates, self._feeder)
        try:
            self._open(prepared)
        except CpulaunchError:
            self._descendants.close(all_ended=True)
            raise
        room = Room(self._current, self._workers, self._descendants)
        self._loading = Loading(self._current, self._workers, self._service, room, self.console)
        self._mirror = Mirror(prepared, self._loop, self.console) if prepared.mirrors else None
        self._awaits_copies = prepared.mirrors
        self._began = time.monotonic()
        self._changes = Changes(
            self._current,
            self._workers,
            self._service,
            self._output,
            self._status,
            self._templates,
            room,
            self._mirror,
            self._releases,
        )
        self._confinement = Confinement(self._current, self.console)
        self._notifier = Notifier(prepared.inherited, self._loop, self.console)
        self._recycling = Recycling(policy.max_memory, self._descendants, self.console) if policy.max_memory else None

    def _open(self, prepared: Prepared) -> None:
        self._workers.raise_file_limit(prepared.settings, len(prepared.started))
        self._service = Service(prepared, self._loop, self.console, self._descendants, lambda: self._state)
        self._status = Status(self._current, self._workers, self._descendants, self._service, self._releases)
        self._metrics = None
        if address := prepared.settings.serving.metrics:
            self._metrics = MetricsServer(
                address,
                self._loop,
                lambda: self._state.is_ready,
                lambda: self._status.metrics(self._state),
                self._service.add_worker_metrics,
            )
        self._output.open_logs(prepared.started)
        try:
            control.Server(self._loop, self._on_request)
        except OSError as error:
            self.console.warn(f"scale, reload and status cannot reach this launch: no Unix socket ({error.strerror})")

    def run(self) -> Outcome:
        """Return once no descendant is left."""
        if self._metrics:
            self.console.say(f"/metrics and /ready are on {self._metrics.address}", "metrics")
        try:
            self._supervise()
            self._service.front.close()
            sweep.end_leftovers(self._state, self._descendants, self._workers.signalled, self._loop, self._output)
            self._reap()  # A template or a balancer that ended a moment ago would be left as a zombie.
            status = self._feeder.finish(self._state.status) if self._feeder else self._state.status
            sweep.deliver_output(lambda: self._state, self._loop, self._output)
        finally:
            self._descendants.close(all_ended=self._state.finished)
        return Outcome(status or self._output.status, self._began, tuple(self._errors), self._loading.fits)

    def _supervise(self) -> None:
        next_check = time.monotonic() + CHECK_INTERVAL
        while not self._state.finished:
            self._wait(next_check)
            if self._output.reader_left and not self._state.stopping:
                self._dispatch(events.StopRequested(signal.SIGTERM, status=128 + signal.SIGPIPE))
            if time.monotonic() >= next_check:
                self._periodic_check()
                next_check = time.monotonic() + CHECK_INTERVAL
            self._workers.pass_on_stops(self._state.stop_deadline)
            self._look_at_workers()
            is_starting = self._awaits_copies or self._loading.is_rearranging(self._state)
            may_change = self._state.stopping or self._state.change or not is_starting
            while may_change and (change := self._changes.next_event(self._state)):
                self._dispatch(change)
            self._tick()
        self._templates.drop_all()
        self._changes.next_event(self._state)  # Turns away whoever still waits.

    def _has_first_copies(self) -> bool:
        """Return whether `--mirror` has made the copies that the first workers need. Stop the launch if it cannot."""
        if self._mirror and self._awaits_copies and not self._state.stopping:
            say = partial(self.console.say, event="copying")
            try:
                self._awaits_copies = not self._mirror.is_renewed_for(self, lambda: self._current.prepared, "", say)
            except CpulaunchError as error:
                self._fail(str(error), "not-mirrored", error.exit_code)
            self._began = time.monotonic()
        return not self._awaits_copies

    def _fail(self, message: str, event: str, status: int) -> None:
        self._carry_out(Report(message, event, error=True))
        self._dispatch(events.StopRequested(signal.SIGTERM, status=status))

    def _tick(self) -> None:
        if self._feeder:
            self._follow(self._feeder.look(self._state, self._workers.paused))
        self._follow(self._loading.look(self._state))
        self._service.announce(self._state)  # Only now, since that look may have changed the count of `auto`.
        if self._has_first_copies():
            self._held = self._templates.start_missing(self._state, self._workers.links_for_template)
            self._held |= self._loading.held(self._state)
            self._held |= self._feeder.held(self._state) if self._feeder else frozenset()
        else:
            self._held = self._state.wanted
        if self._current.prepared.asked.strict:
            self._refuse_unforked()
        self._dispatch(events.Tick(self._held))

    def _refuse_unforked(self) -> None:
        """Under `--strict`, fail a launch or a change whose workers cannot be forked. A restart goes ahead."""
        change = self._state.change
        for key in self._state.ids(Phase.WAITING):
            slot = self._state.slots[key]
            note = self._templates.warning_for(slot.rank)
            if note and not slot.late:
                self._fail(f"--strict: {note}", note.code, UsageError.exit_code)
                return
            if note and slot.on_trial and change and not change.failure:
                self._dispatch(events.Exited((Exit(key, UsageError.exit_code, f"is refused by --strict: {note}"),)))
                return

    def _wait(self, at_latest: float) -> None:
        now = time.monotonic()
        due = lifecycle.next_wake(self._state, now, self._held)
        due = min(due, self._loading.next_look(self._state))
        wake = max(now, min(due, self._service.next_look(self._state, now), self._workers.next_look(now), at_latest))
        self._loop.wait(wake - now)
        self._output.resume()
        overrun = time.monotonic() - wake
        if overrun > _PAUSE:
            self._service.paused(overrun + CHECK_INTERVAL)
            self._dispatch(events.Paused(overrun))

    def _dispatch(self, event: Event) -> None:
        is_change = isinstance(event, events.ChangeRequested)
        if not self._state.drains and self._service.knows_a_port(self._state, or_their_own=is_change):
            self._events.append(events.PortKnown())
        self._events.append(event)
        while self._events:
            self._state, actions = lifecycle.step(self._state, self._events.popleft(), time.monotonic())
            if self._service.haproxy:
                self._service.haproxy.adopt(self._current.prepared)
            self._service.follow(self._state)
            self._notifier.follow(self._state)
            if any(isinstance(action, events.Send) for action in actions):
                self._descendants.refresh()  # A command that a shell has only just started must get the signal too.
            for action in actions:
                self._carry_out(action)

    def _follow(self, steps: Iterable[Event | Report]) -> None:
        for step in steps:
            if isinstance(step, Report):
                self._carry_out(step)
            else:
                self._dispatch(step)

    def _carry_out(self, action: Action) -> None:
        if isinstance(action, events.Spawn):
            self._spawn(action.slot)
        elif isinstance(action, events.Send):
            self._events.extend(self._workers.stop(action.slot, action.signal, self._state.slots[action.slot].deadline))
            if self._feeder:
                self._feeder.dismiss(action.slot)
        elif isinstance(action, events.ChangeStopped):
            self._changes.stopped(action, self._state)
        elif isinstance(action, events.ChangeEnded):
            self._changes.ended(action, self._state)
        elif action.error:
            self._errors.append(action)
            self.console.error(action.message, action.event, action.rank)
        else:
            self.console.warn(action.message, action.event, action.rank)

    def _look_at_workers(self) -> None:
        now = time.monotonic()
        verdicts = self._service.look(self._state, now)
        for key in [key for key, verdict in verdicts.items() if verdict.is_hung]:
            timeout = self._current.prepared.settings.serving.health_timeout
            evidence = f"{self._service.why_not_serving(key, self._state)} for {timeout:g} s"
            self._events.extend(self._workers.kill_for(key, f"was killed as hung ({evidence}; see --health-timeout)"))
        for key in [key for key, verdict in verdicts.items() if verdict.is_refusing]:
            cause = f"was killed for failing --request ({self._service.why_not_serving(key, self._state)})"
            self._events.extend(self._workers.kill_for(key, cause))
        serving = frozenset(key for key, verdict in verdicts.items() if verdict.state == "serving")
        if self._feeder:
            serving = self._feeder.answering
        if serving != self._state.serving:
            self._dispatch(events.Serving(serving, are_servers=self._service.has_servers))
        if self._state.ids(*LEAVING):
            self._dispatch(events.Drained(self._service.front.drain(self._state, now)))
        if self._recycling:
            self._recycling.measure_fresh(self._state)

    def _spawn(self, key: SlotId) -> None:
        slot = self._state.slots[key]
        if slot.late:
            self._follow_limits()  # numactl would refuse CPUs that were taken away a moment ago.
        # A worker that a scale is about to retire has a job only in the earlier plan.
        job = self._current.jobs.get(slot.rank) or self._current.earlier_jobs[slot.rank]
        secrets = [value for _, value in self._current.prepared.settings.environment.env]
        try:
            job, listener, variables = self._service.admit(key, job, secrets)
            self._workers.start(key, job, listener, variables)
        except OSError as error:
            cause = f"could not start: {error.strerror} (check the limits on processes, memory and open files)"
            self._service.ended(key, 0, self._state)
            self._events.append(events.Exited((Exit(key, CpulaunchError.exit_code, cause),)))
            return
        self._changes.worker_started(key, self._state)
        if slot.restarts:
            self._status.restarts[slot.rank] += 1
        if slot.late and not self._feeder:
            self.console.say(self._current.prepared.summary(job), "started", slot.rank)
        if slot.late and self._mirror:
            self._mirror.warn_if_lacking(job)

    def _on_request(self, request: control.Message, client: control.Client) -> None:
        """Answer a question at once. A change is answered when it is over."""
        token, variables = str(request.get("token", "")), control.variables_in(request)
        if isinstance(count := request.get("scale"), int):
            self._changes.add(ChangeOrder("scale", client, workers=count, token=token))
        elif request.get("ask") in ("reload", "reload-with-env") and variables is not None:
            self._changes.add(ChangeOrder("reload", client, variables=variables, token=token))
        elif request.get("ask") == "give-up" and token:
            self._changes.interrupt(token)
            client.answer({})
        elif request.get("ask") == "status":
            is_settled = not request.get("probe") or self._service.is_settled(self._state)
            client.answer(self._status.document(self._state) | {"settled": is_settled})
        elif request.get("ask") == "addresses":
            client.answer({"addresses": self._service.addresses(self._state)})
        else:
            client.refuse(UsageError("the launch did not understand the request", "use the same version of cpulaunch"))

    def _on_signals(self) -> None:
        for number, from_terminal in signals.received(self._signals):
            ignored = number in self._caller.ignored
            if number == signal.SIGCHLD:
                self._reap()
            elif number == signal.SIGTSTP or (number in signals.SUSPENDING and from_terminal):
                if not ignored:
                    self._workers.suspend(number, from_terminal)
            elif (number in signals.STOPPING or (self._feeder and number == signal.SIGHUP)) and not ignored:
                if self._feeder:
                    self._feeder.interrupt(number)
                informed = self._workers.on_terminal if from_terminal else frozenset()
                self._dispatch(events.StopRequested(number, informed))
            else:
                self._workers.relay(number, from_terminal)
                if number == signal.SIGHUP and self._held and self._state.has_not_begun and not ignored:
                    self._dispatch(events.StopRequested(number))  # It would have ended a worker that was importing.
                elif number == signal.SIGHUP:
                    self._dispatch(events.HungUp())

    def _reap(self) -> None:
        if self._state.stopping:
            self._templates.drop_all()  # A TERM to the whole group has ended them too, which is no news.
        exits = self._workers.reap(self._state.ids(Phase.STOPPING))
        if not exits:
            return
        self._follow(self._loading.exited(self._state, exits))
        for ending in exits:
            if advice := self._service.ended(ending.slot, ending.status, self._state):
                self._changes.evidence.append(advice)
                self._carry_out(Report(advice, "port-advice", self._state.slots[ending.slot].rank, error=True))
        if self._feeder:
            exits = [self._feeder.ended(ending, self._output.last_lines(ending.slot, most=40)) for ending in exits]
        unanswered = self._service.front.unanswered
        self._dispatch(events.Exited(tuple(one._replace(unanswered=unanswered(one.slot)) for one in exits)))
        for ending in exits:
            slot = self._state.slots.get(ending.slot)
            if slot is None or slot.phase is Phase.WAITING or (slot.on_trial and not self._state.stopping):
                # What it left behind would hold its successor's port and cores.
                self._descendants.refresh()
                self._descendants.kill(ending.slot)
            self._output.forget_last_lines(ending.slot)

    def _periodic_check(self) -> None:
        self._reap()  # The last of a stopping group may have had another parent.
        self._changes.keep_clients_waiting(self._state)
        now, members = time.monotonic(), self._descendants.refresh()
        if fault := self._service.periodic_check(self._state, now):
            self._fail(fault, "balancer", CpulaunchError.exit_code)
        if self._state.stopping:
            return
        self._follow_limits()
        if self._mirror:
            self._mirror.warn_of_writes(now)
        slots = self._state.slots
        self._confinement.enforce({pid: slots[key].rank for pid, key in members.items() if key in slots})
        if self._recycling and self._changes.idle:
            outgrown = self._recycling.choose(self._state, self._service.verdicts(self._state), now)
            if outgrown is not None:
                self._changes.add(ChangeOrder("recycle", slot=outgrown))

    def _follow_limits(self) -> None:
        running = self._workers.jobs
        if not self._current.follow_limits(running):
            return
        for job in self._current.jobs.values():
            self.console.say(self._current.prepared.summary(job), "moved", job.rank)
        misfits = self._current.outdated(running, threads_only=True)
        if misfits and self._state.policy.restart == "always":
            self._changes.add(ChangeOrder("refit"))
        elif misfits:
            self.console.warn(
                f"the thread count of {counted(len(misfits), 'running worker')} no longer fits and cannot change; "
                "`cpulaunch reload` replaces them in turn, as --restart always would"
            )
