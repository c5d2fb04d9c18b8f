"""The supervisor: one thread and one loop that feed events to the lifecycle and carry out its actions."""

import gc
import os
import signal
import time
from collections import deque
from typing import TYPE_CHECKING

from cpulaunch.core import lifecycle
from cpulaunch.core.lifecycle import Event, Exit, Exited, Phase, PortShared, Replanned, Send, Spawn, StopRequested, Tick
from cpulaunch.core.model import Request, counted
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.runtime import libc, signals
from cpulaunch.runtime.family import Family
from cpulaunch.runtime.loop import Loop
from cpulaunch.runtime.output import Output
from cpulaunch.runtime.placement import Placement
from cpulaunch.runtime.ports import Ports
from cpulaunch.runtime.recipe import Recipe
from cpulaunch.runtime.workers import Workers

if TYPE_CHECKING:
    from cpulaunch.runtime.control import Message, Reply

# The kernel announces neither a new cpuset nor a moved thread, so both are polled.
PATROL_INTERVAL = 1.0
# A launch that is over sooner than this never pays for the control socket.
_FIRST_PATROL = 0.02
_LEFTOVER_GRACE = 2.0
_STALLED_READER = 2.0


class Supervisor:
    """Runs one launch to its end."""

    def __init__(self, recipe: Recipe, asked: Request, inherited: signals.Inherited) -> None:
        """Claim the port, the logs and the descriptors. A refusal comes before any worker starts."""
        self._inherited = inherited
        self._loop = Loop()
        self._signals = libc.signalfd(signals.HANDLED)
        self._loop.watch(self._signals, self._on_signals)
        libc.adopt_orphans()
        self._family = Family()
        self._output = Output(self._loop, recipe.settings)
        self.console = self._output.console
        self._workers = Workers(self._family, self._output, inherited)
        try:
            self._workers.make_room(recipe.settings, len(recipe.ranks))
            self._ports = Ports(recipe.settings, self._loop, self.console, self._family)
            self._ports.hold(min(recipe.ranks))
            self._output.open_logs(recipe.ranks)
        except CpulaunchError:
            self._family.close(all_ended=True)
            raise
        self.recipe = recipe._replace(settings=recipe.settings._replace(listen=self._ports.listen))
        self._placement = Placement(self.recipe, asked, self._family, self.console)
        self._state = lifecycle.begin(recipe.settings.policy, recipe.ranks)
        self._events: deque[Event] = deque()
        self._oom_kills = self._placement.cgroups().oom_kills()
        self._controlled = False
        self._scaling: Reply | None = None

    def run(self) -> int:
        """Return the launch's exit status, once no descendant is left."""
        try:
            self._supervise()
            self._sweep()
            self._flush()
        finally:
            self._family.close(all_ended=self._state.finished)
        return self._state.status

    def _supervise(self) -> None:
        next_patrol = time.monotonic() + _FIRST_PATROL
        while not self._state.finished:
            now = time.monotonic()
            self._loop.wait(min(lifecycle.next_wake(self._state, now), self._ports.next_look(now), next_patrol) - now)
            self._output.resume()
            if self._output.reader_left and self._state.stop_deadline is None:
                self._dispatch(StopRequested(signal.SIGTERM, status=128 + signal.SIGPIPE))
            if time.monotonic() >= next_patrol:
                self._patrol()
                next_patrol = time.monotonic() + PATROL_INTERVAL
            now = time.monotonic()
            self._ports.look(self._state, now)
            self._dispatch(Tick(self._ports.ready(self._state, now) | self._ports.drained(self._state, now)))
            if self._scaling:
                self._answer_scale(self._scaling)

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
                    (self.console.error if action.error else self.console.warn)(action.message)

    def _spawn(self, rank: int, late: bool) -> None:
        if late:
            self._follow_limits()  # numactl would refuse CPUs that were taken away a moment ago.
        recipe = self._placement.recipe
        try:
            self._workers.start(recipe, rank, *self._ports.admit(rank))
        except OSError as error:
            cause = f"could not start: {error.strerror} (check the limits on processes, memory and open files)"
            self._events.append(Exited((Exit(rank, CpulaunchError.exit_code, cause),)))
        else:
            self._placement.started_as[rank] = recipe.plan.workers[rank]
            if late:
                self.console.say(recipe.summary(rank))

    def _on_signals(self) -> None:
        for number, from_terminal in signals.received(self._signals):
            if number == signal.SIGCHLD:
                self._reap()
            elif number == signal.SIGTSTP:
                if number not in self._inherited.ignored:
                    self._workers.suspend(from_terminal)
            elif number in signals.STOPPING and number not in self._inherited.ignored:
                self._dispatch(StopRequested(number, self._workers.on_terminal if from_terminal else frozenset()))
            else:
                self._workers.relay(number, from_terminal)  # Under nohup, a HUP stops nothing.

    def _reap(self) -> None:
        exits = tuple(map(self._diagnosed, self._workers.reap(self._state.ranks(Phase.STOPPING))))
        if not exits:
            return
        for ending in exits:
            self._ports.ended(ending.rank, ending.status, self._state)
        self._dispatch(Exited(exits))
        for rank in (ending.rank for ending in exits):
            del self._placement.started_as[rank]
            if rank not in self._state.slots or self._state.slots[rank].phase is Phase.WAITING:
                # What it left behind would hold its successor's port and cores.
                self._family.signal_rank(rank, signal.SIGKILL)

    def _diagnosed(self, ending: Exit) -> Exit:
        if ending.status == 128 + signal.SIGKILL and self._placement.cgroups().oom_kills() > self._oom_kills:
            self._oom_kills += 1
            return ending._replace(cause="ran out of memory and was killed (raise the limit, or run fewer workers)")
        return ending

    def _patrol(self) -> None:
        if not self._controlled:
            from cpulaunch.runtime import control

            self._controlled = True
            gc.set_threshold(700)  # Start-up is over, and the entry point had raised it.
            try:
                control.Server(self._loop, self._on_request)
            except OSError as error:
                self.console.warn(f"`cpulaunch scale` cannot reach this launch: no Unix socket ({error.strerror})")
            return
        self._reap()  # The last of a stopping group may have had another parent.
        if fault := self._ports.patrol(self._state, time.monotonic()):
            self.console.error(fault)
            self._dispatch(StopRequested(signal.SIGTERM, status=CpulaunchError.exit_code))
        if self._state.stop_deadline is None:
            self._follow_limits()
            self._placement.confine()

    def _follow_limits(self) -> None:
        if not self._placement.follow_limits():
            return
        wanted, recipe = self._state.wanted, self._placement.recipe
        for rank in sorted(wanted):
            self.console.say(recipe.summary(rank))
        misfits = self._placement.outdated(wanted, threads_only=True)
        if misfits and self._state.policy.restart == "always":
            self.console.say(f"restarting {counted(len(misfits), 'worker')} in turn, for the new thread counts")
            self._events.append(Replanned(wanted, misfits))
        elif misfits:
            self.console.warn(
                f"the thread count of {counted(len(misfits), 'running worker')} no longer fits and cannot change; "
                f"`cpulaunch scale {len(wanted)}` restarts them in turn, as --restart always would"
            )

    def _on_request(self, request: "Message", reply: "Reply") -> None:
        count = request.get("scale")
        try:
            if isinstance(count, int):
                self._scale(count)
                self._scaling = reply
            elif request.get("ask") == "serving":
                reply({"serving": self._ports.all_serve(self._state)})
            elif request.get("ask") == "status":
                reply(self._status())
            else:
                raise UsageError("the launch did not understand the request", "use the same version of cpulaunch")
        except CpulaunchError as error:
            reply({"error": error.message, "hint": error.hint})

    def _scale(self, count: int) -> None:
        if self._state.stop_deadline is not None:
            raise UsageError("that launch is stopping", "start a new one")
        recipe = self._placement.scaled(count)
        self._workers.make_room(recipe.settings, count)
        self._output.open_logs(recipe.ranks)
        if self._scaling:
            self._scaling({"error": f"a later request scaled the launch to {count}", "hint": "see `cpulaunch ps`"})
        self.console.say(f"scaling from {len(self._state.wanted)} to {counted(count, 'worker')}")
        self._placement.adopt(recipe)
        self._dispatch(Replanned(recipe.ranks, self._placement.outdated(recipe.ranks, threads_only=False)))

    def _answer_scale(self, reply: "Reply") -> None:
        if self._state.stop_deadline is not None:
            reply({"error": "the launch stopped while it was scaling", "hint": "see its output", "failed": True})
        elif self._state.steady:
            reply(self._status())
        else:
            return
        self._scaling = None

    def _status(self) -> "Message":
        recipe, pids = self._placement.recipe, self._workers.pids
        members: dict[int, list[int]] = {rank: [] for rank in sorted(self._state.wanted)}
        for pid, rank in self._family.refresh().items():
            members.get(rank, []).append(pid)
        workers = [
            {
                "rank": rank,
                "pid": pids.get(rank),
                "processes": processes,
                "cpus": list(share.cpus),
                "threads": share.threads,
            }
            for rank, processes in members.items()
            for share in [recipe.plan.workers[rank]]
        ]
        notes = [note._asdict() for note in recipe.plan.notes]
        return {"backend": recipe.binding.backend, "port": self._ports.port, "workers": workers, "notes": notes}

    def _sweep(self) -> None:
        """End what the workers left behind: TERM first, and KILL for whatever outlasts a short grace."""
        deadline = time.monotonic() + min(_LEFTOVER_GRACE, self._state.policy.grace)
        if os.isatty(0):  # The program behind a wrapper on the terminal hears of the stop only now.
            deadline = max(deadline, self._state.stop_deadline or 0.0)
        told: set[int] = set()
        while (survivors := self._family.survivors()) and time.monotonic() < deadline + _LEFTOVER_GRACE:
            overdue = time.monotonic() >= deadline
            for pid in set(survivors) - (set() if overdue else told):
                signals.send(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            told.update(survivors)
            self._loop.wait(lifecycle.POLL)
            self._output.resume()
        for pid in self._family.survivors():
            self.console.warn(f"process {pid} survives the launch, because it cannot be killed from here")

    def _flush(self) -> None:
        """Deliver the rest of the output. A pager may take its time, but a stalled reader blocks no stop."""
        self._output.finish()
        began = time.monotonic()
        while self._output.backlog:
            if self._state.stop_deadline is not None:
                # After a failure the reader gets longer, because the end of the output says what went wrong.
                patience = _STALLED_READER + (0 if self._state.stop_requested else self._state.policy.grace)
                gave_up = max(began, min(self._output.last_progress, self._state.stop_deadline)) + patience
                if time.monotonic() >= gave_up:
                    self.console.error(f"dropped {self._output.backlog:,} bytes of output that nobody read")
                    return
            self._loop.wait(PATROL_INTERVAL / 4)
