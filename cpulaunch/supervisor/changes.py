"""Carry out `scale`, `reload` and the launcher's own replacements, one after another, and answer for each."""

from collections import deque
from typing import NamedTuple

from cpulaunch.core.model import Note, counted
from cpulaunch.core.supervision import UP, Change, SlotId, State
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.jobs import claiming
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
_TURN_PATIENCE = 2.0  # The loop stands still meanwhile, and the client soon takes silence for a suspended launch.
_DIVIDED_JOB = Note(
    "scale-without-port",
    "these workers have no port, and if they divide a job by rank, a new count skips some of it and repeats some",
    "in that case run the job again, with the count that you want",
    warning=True,
)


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
        self._notes: tuple[Note, ...] = ()  # for the client of the active change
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
        self._earlier_plan, self._notes = None, ()
        if wish.kind == "scale":
            self._adopt_count(wish.workers, state)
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
        if wish.kind == "scale" and not (change.servers or self._ports.can_overlap) and change.wanted != state.wanted:
            self._notes = (_DIVIDED_JOB,)
            console.notes(self._notes)
        return ChangeRequested(change, stale)

    def _adopt_count(self, count: int, state: State) -> None:
        before, console = self._current.prepared, self._output.console
        with claiming.turn(before.request._replace(ninstances=count), before.settings, _TURN_PATIENCE) as notes:
            prepared = self._current.scaled(count)
            self._workers.make_room(prepared.settings, count)
            self._output.open_logs(prepared.started)
            console.say(f"scaling from {len(state.wanted)} to {counted(count, 'worker')}", "scaling")
            console.notes(notes)
            self._earlier_plan = before
            self._current.adopt(prepared, self._workers.jobs)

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
            document = self._status.document(state)
            document["notes"] += [note._asdict() for note in self._notes]
            wish.client.answer(document)
            return
        serving = len({state.slots[key].rank for key in state.serving})
        outcome = f"{serving} of {counted(len(state.wanted), 'worker')} still serving, and the launch's output has more"
        wish.client.refuse(CpulaunchError(f"the {wish.kind} failed: {failure}", outcome), self.evidence)
