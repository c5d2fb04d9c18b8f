"""Carry out `scale`, `reload` and the launcher's own replacements, one after another, and answer for each."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cpulaunch.core.model import counted
from cpulaunch.core.secrets import without_secrets
from cpulaunch.core.supervision import UP, Change, SlotId, State
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.jobs import claiming
from cpulaunch.jobs.job import Prepared
from cpulaunch.serving import advice
from cpulaunch.serving.service import Service
from cpulaunch.supervisor import change_reports
from cpulaunch.supervisor.control import Client
from cpulaunch.supervisor.memory.room import Room
from cpulaunch.supervisor.mirror.mirror import Mirror
from cpulaunch.supervisor.output.output import Output
from cpulaunch.supervisor.processes.templates import Templates
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.releases import Releases, Variables
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.rules.events import ChangeEnded, ChangeGivenUp, ChangeRequested, ChangeStopped
from cpulaunch.supervisor.status import Status

_MAX_WAITING = 16
_INTERRUPTED, _REPLACED = "it was given up with Ctrl-C", "a newer reload took its place"
_TURN_PATIENCE = 2.0  # The loop stands still meanwhile, and the client soon takes silence for a suspended launch.


class ChangeOrder(NamedTuple):
    """A change that has been asked for: `scale`, `reload`, `refit` after new limits, or `recycle`."""

    kind: str
    client: Client | None = None
    workers: int = 0
    slot: SlotId | None = None
    variables: Variables = ()
    token: str = ""  # by which its command can give it up


class Changes:
    """Prepares each change for the lifecycle, which decides how it goes, and undoes its plan if it fails."""

    def __init__(
        self,
        current: CurrentPlan,
        workers: Workers,
        service: Service,
        output: Output,
        status: Status,
        templates: Templates,
        room: Room,
        mirror: Mirror | None,
        releases: Releases,
    ) -> None:
        self._mirror = mirror
        self._room = room
        self._templates = templates
        self._current = current
        self._workers = workers
        self._service = service
        self._output = output
        self._status = status
        self._releases = releases
        self._waiting: deque[ChangeOrder] = deque()
        self._active: ChangeOrder | None = None
        self._earlier_plan: Prepared | None = None
        self._progress = change_reports.Progress(service)
        self._given_up: deque[str] = deque(maxlen=_MAX_WAITING)  # tokens, since one may overtake its order
        self._reason_to_give_up: str | None = None
        self.evidence: list[str] = []  # what else is known of the worker that stopped the active change

    @property
    def idle(self) -> bool:
        return self._active is None and not self._waiting

    def add(self, order: ChangeOrder) -> None:
        """Queue a change. A reload takes the place of any unfinished change but a `scale`."""
        if order.client and order.client.has_left():
            return  # It had no answer from a launch that was suspended, and has told its user so.
        if order.client and order.token in self._given_up:
            order.client.refuse(_not_begun(order, _INTERRUPTED))
            return
        if order.kind == "reload":
            self._give_up(lambda other: other.kind != "scale", _REPLACED)
        if len(self._waiting) >= _MAX_WAITING and order.client:
            order.client.refuse(CpulaunchError(f"{_MAX_WAITING} changes are waiting already", "let those finish first"))
        elif order.client or order not in self._waiting:
            self._waiting.append(order)
            if order.client and self._active:
                order.client.send_progress(f"waiting for the earlier {self._active.kind} to end")

    def interrupt(self, token: str) -> None:
        """Give up the change of a command that has had Ctrl-C."""
        self._given_up.append(token)
        self._give_up(lambda order: order.token == token, _INTERRUPTED)

    def _give_up(self, is_meant: Callable[[ChangeOrder], bool], reason: str) -> None:
        for order in list(filter(is_meant, self._waiting)):
            self._waiting.remove(order)
            if order.client:
                order.client.refuse(_not_begun(order, reason))
        if self._active and is_meant(self._active):
            self._reason_to_give_up = reason

    def worker_started(self, key: SlotId, state: State) -> None:
        """Note a worker's release, and tell the waiting command which worker its change is at."""
        self._releases.started(key, state)
        slot, change = state.slots[key], self._releases.change
        if self._active and change and slot.on_trial and state.change and not state.change.failure:
            change["rank"] = slot.rank
            self._tell(self._progress.started(key, slot.rank))

    def _tell(self, line: str) -> None:
        if self._active and self._active.client:
            self._active.client.send_progress(line)

    def keep_clients_waiting(self, state: State) -> None:
        """Show each waiting command that the launch is alive, and name a worker that is slow to serve or to leave."""
        for line in self._progress.slow_to_leave(state):
            self._say(self._active, line, "waiting")
        for line in self._progress.slow_to_serve(state):
            self._tell(line)
        for order in (self._active, *self._waiting):
            if order and order.client:
                order.client.send_progress()

    def _say(self, order: ChangeOrder | None, line: str, event: str) -> None:
        self._output.console.say(line, event)
        if order and order.client:
            order.client.send_progress(line)

    def next_event(self, state: State) -> ChangeRequested | ChangeGivenUp | None:
        """Give up the change that is no longer wanted, or begin the next one that can be made."""
        reason, self._reason_to_give_up = self._reason_to_give_up, None
        if reason and self._active:
            return ChangeGivenUp(reason)
        while self._waiting and (self._active is None or state.stopping):
            if not (state.stopping or state.finished or self._service.is_settled(state)):
                return None
            order = self._waiting.popleft()
            try:
                self._require_possible(state)
                if not self._has_copies(order):
                    self._waiting.appendleft(order)
                    return None
                event = self._begin(order, state)
            except CpulaunchError as error:
                self._releases.change_failed(order.kind, None, self._without_secrets(error.message, order))
                if order.client:
                    order.client.refuse(error)
                elif not state.stopping:
                    self._output.console.warn(str(error), "change-failed")
                continue
            self._active, self.evidence = order, []
            staying = {state.slots[key].rank for key in state.ids(*UP) - event.stale}
            self._progress = change_reports.Progress(self._service, len(event.change.wanted - staying))
            self._releases.change_began(order.kind)
            if order.client:
                order.client.send_progress()
            return event
        return None

    def _require_possible(self, state: State) -> None:
        if self._current.prepared.settings.map:
            raise UsageError("the workers of `map` cannot be changed", "stop the job, and run it again with --resume")
        if state.stopping or state.finished:
            raise UsageError("that launch is stopping", "start a new one")
        if not all(verdict.can_be_replaced for verdict in self._service.verdicts(state).values()):
            hint = (
                "if they are still loading, run `cpulaunch status --wait SECONDS` first; "
                f"otherwise {advice.UNKNOWN.hint}"
            )
            raise CpulaunchError(f"nothing is changed: {advice.UNKNOWN.message}", hint)

    def _has_copies(self, order: ChangeOrder) -> bool:
        """Return whether `--mirror` has its copies for a change. They come first, so a lack of room costs no worker."""
        if not (self._mirror and order.client):
            return True
        say = partial(self._say, order, event="copying")
        if order.kind == "scale":
            return self._mirror.is_renewed_for(order, partial(self._current.scaled, order.workers), "", say)
        return self._mirror.is_renewed_for(order, lambda: self._current.prepared, self._releases.folder.path, say)

    def _begin(self, order: ChangeOrder, state: State) -> ChangeRequested:
        self._earlier_plan = None
        if order.kind == "scale":
            return self._scale(order, state)
        if order.kind == "reload":
            stale = state.ids(*UP)
        elif order.kind == "refit":
            stale = self._current.outdated(self._workers.jobs, threads_only=True)
        else:
            stale = state.ids(*UP) & {order.slot}
        event = self._fitted(order, state, self._current.prepared, stale)
        if order.kind == "reload":
            self._releases.begin(order.variables)
            number, _, folder, _ = self._releases.current
            line = f"replacing {counted(len(state.wanted), 'worker')} in turn, from {folder!r}, as release {number}"
            self._output.console.say(line, "reloading")
            self._templates.drop_all()
        elif order.kind == "refit":
            self._output.console.say(f"restarting {counted(len(stale), 'worker')} in turn, for the new thread counts")
        return event

    def _scale(self, order: ChangeOrder, state: State) -> ChangeRequested:
        before, console, count = self._current.prepared, self._output.console, order.workers
        with claiming.turn(before.request._replace(ninstances=count), before.settings, _TURN_PATIENCE) as notes:
            prepared = self._current.scaled(count)
            stale = self._current.outdated(self._workers.jobs, threads_only=False, plan=prepared)
            event = self._fitted(order, state, prepared, stale)
            self._workers.raise_file_limit(prepared.settings, count)
            self._output.open_logs(prepared.started)
            console.say(f"scaling from {len(state.wanted)} to {counted(count, 'worker')}", "scaling")
            console.notes(notes)
            self._earlier_plan = before
            self._current.adopt(prepared, self._workers.jobs)
        return event

    def _fitted(self, order: ChangeOrder, state: State, plan: Prepared, stale: frozenset[SlotId]) -> ChangeRequested:
        """Return the change, with overlap if that is wanted and memory allows. Raise if it does not fit at all."""
        overlap = state.policy.replace == "overlap" if state.policy.replace else self._service.can_overlap
        templates = self._templates.memory_for(plan.started.values(), anew=order.kind == "reload")
        shortage = self._room.check_change(state, len(plan.started), stale, templates, overlap)
        if shortage and overlap:
            self._output.console.warn(shortage, "no-overlap")
            if order.client:
                order.client.send_progress(shortage)
        return ChangeRequested(Change(frozenset(plan.started), overlap and not shortage), stale)

    def stopped(self, action: ChangeStopped, state: State) -> None:
        if action.blamed is not None:
            if self._workers.pid_of(action.blamed):
                self.evidence.append(self._service.why_not_serving(action.blamed, state))
            self.evidence += self._output.last_lines(action.blamed)
        if self._active and self._active.kind == "reload":
            self._releases.go_back()
            self._templates.drop_all()
        if self._earlier_plan and action.rolls_back:
            self._current.go_back(self._earlier_plan, self._workers.jobs)

    def ended(self, action: ChangeEnded, state: State) -> None:
        order, self._active, failure = self._active, None, action.failure
        change, self._releases.change, self._reason_to_give_up = self._releases.change, None, None
        if order and change and failure:
            self._releases.change_failed(order.kind, change["release"], failure)
        if order is None or order.client is None:
            return
        if self._mirror and not state.stopping:
            self._mirror.keep_only(self._current.prepared)
        if failure is None:
            self._output.console.say(f"the {order.kind} is done", "changed")
            notes = [change_reports.cut_short(rank) for rank in sorted(action.cut_short)]
            notes += [advice.what_was_seen(self._current.prepared.settings)] if self._progress.ranks else []
            document = self._status.document(state)
            document["notes"] += [note._asdict() for note in notes]
            order.client.answer(document)
            return
        serving = len({state.slots[key].rank for key in state.serving})
        outcome = f"{serving} of {counted(len(state.wanted), 'worker')} still serving"
        kept = self._releases.current.number
        if ahead := [key for key in state.ids(*UP) if (one := self._releases.of_worker(key)) and one.number > kept]:
            outcome += f", {len(ahead)} on the failed release until the next `cpulaunch reload`"
        error = CpulaunchError(
            f"the {order.kind} failed: {failure}", f"{outcome}; for the cause, read the launch's output"
        )
        order.client.refuse(error, [self._without_secrets(line, order) for line in self.evidence])

    def _without_secrets(self, text: str, order: ChangeOrder) -> str:
        settings = self._current.prepared.settings
        request = settings.serving.request
        values = [value for _, value in (*settings.environment.env, *order.variables)]
        return without_secrets(text, [*values, *(request.secrets if request else ())])


def _not_begun(order: ChangeOrder, reason: str) -> CpulaunchError:
    return CpulaunchError(f"the {order.kind} did not begin: {reason}", "it has changed nothing")
