"""Carry out `scale`, `reload` and the launcher's own replacements, one after another, and answer for each."""

from collections import deque
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import UP, Change, SlotId, State
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.jobs.job import Prepared
from cpulaunch.serving.ports import Ports
from cpulaunch.supervisor.control import Client
from cpulaunch.supervisor.events import ChangeRequested, ChangeStopped
from cpulaunch.supervisor.output import Output
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.status import Status
from cpulaunch.supervisor.templates import Templates
from cpulaunch.supervisor.workers import Workers

_MAX_WAITING = 16


class Wish(NamedTuple):
    """A change that has been asked for: `scale`, `reload`, `refit` after new limits, or `recycle`."""

    kind: str
    client: Client | None = None
    workers: int = 0
    slot: SlotId | None = None


class Changes:
    """The lifecycle decides how a change goes. This prepares it, and undoes its plan if it fails."""

    def __init__(
        self, current: CurrentPlan, workers: Workers, ports: Ports, output: Output, status: Status, templates: Templates
    ) -> None:
        self._templates = templates
        self._current = current
        self._workers = workers
        self._ports = ports
        self._output = output
        self._status = status
        self._waiting: deque[Wish] = deque()
        self._active: Wish | None = None
        self._earlier_plan: Prepared | None = None
        self.evidence: list[str] = []  # what else is known of the worker that stopped the active change

    @property
    def idle(self) -> bool:
        return self._active is None and not self._waiting

    def add(self, wish: Wish) -> None:
        if len(self._waiting) >= _MAX_WAITING and wish.client:
            wish.client.refuse(CpulaunchError(f"{_MAX_WAITING} changes are waiting already", "let those finish first"))
        elif wish.client or wish not in self._waiting:
            self._waiting.append(wish)

    def keep_clients_waiting(self) -> None:
        for wish in (self._active, *self._waiting):
            if wish and wish.client:
                wish.client.show_life()

    def next_event(self, state: State) -> ChangeRequested | None:
        """Begin the next change that is still wanted and can be made."""
        while self._waiting and (self._active is None or state.stopping):
            wish = self._waiting.popleft()
            if wish.client and wish.client.has_left():
                continue
            try:
                event = self._begin(wish, state)
            except CpulaunchError as error:
                if wish.client:
                    wish.client.refuse(error)
                continue
            self._active, self.evidence = wish, []
            if wish.client:
                wish.client.show_life()
            return event
        return None

    def _begin(self, wish: Wish, state: State) -> ChangeRequested:
        if state.stopping or state.finished:
            raise UsageError("that launch is stopping", "start a new one")
        console, running = self._output.console, self._workers.jobs
        self._earlier_plan = None
        if wish.kind == "scale":
            prepared = self._current.scaled(wish.workers)
            self._workers.make_room(prepared.settings, wish.workers)
            self._output.open_logs(prepared.started)
            console.say(f"scaling from {len(state.wanted)} to {counted(wish.workers, 'worker')}", "scaling")
            self._earlier_plan = self._current.prepared
            self._current.adopt(prepared, running)
            stale = self._current.outdated(running, threads_only=False)
        elif wish.kind == "reload":
            console.say(f"replacing {counted(len(state.wanted), 'worker')} in turn", "reloading")
            self._templates.drop_all()
            stale = state.ids(*UP)
        elif wish.kind == "refit":
            stale = self._current.outdated(running, threads_only=True)
        else:
            stale = state.ids(*UP) & {wish.slot}
        self._ports.readiness.note_ports(state)
        replace = state.policy.replace or ("overlap" if self._ports.can_overlap else "stop-first")
        change = Change(frozenset(self._current.jobs), replace == "overlap", self._ports.readiness.expects_ports)
        return ChangeRequested(change, stale)

    def stopped(self, action: ChangeStopped) -> None:
        if action.blamed is not None:
            health = self._ports.last_health(action.blamed)
            if health and self._workers.pid_of(action.blamed):
                self.evidence.append(health)
            self.evidence += self._output.last_words(action.blamed)
        if self._earlier_plan and action.rolls_back:
            self._current.go_back(self._earlier_plan, self._workers.jobs)

    def ended(self, failure: str | None, state: State) -> None:
        wish, self._active = self._active, None
        if wish is None or wish.client is None:
            return
        if failure is None:
            self._output.console.say(f"the {wish.kind} is done", "changed")
            wish.client.answer(self._status.document(state))
            return
        serving = len({state.slots[key].rank for key in state.serving})
        outcome = f"{serving} of {counted(len(state.wanted), 'worker')} still serving, and the launch's output has more"
        wish.client.refuse(CpulaunchError(f"the {wish.kind} failed: {failure}", outcome), self.evidence)
