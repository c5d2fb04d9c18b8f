"""Supervision as a pure function: `step(state, event, now)` returns the next state and what to do."""

from math import inf
from signal import SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM, Signals
from typing import NamedTuple

from cpulaunch.core.supervision import DEFAULT_MAX_RESTARTS, POLL, SETTLE, Phase, Policy, Slot, State

MAX_BACKOFF = 10.0
HEALTHY_AFTER = 30.0  # a run this long ends a crash loop
DRAIN_PART = 0.75  # of the grace, at most, goes to emptying a queue; what is left in one is lost
SPAWNS_PER_STEP = 16  # so that a stop is noticed while thousands of workers start


class Exit(NamedTuple):
    """A worker's end. `status` is 128+n after signal n."""

    rank: int
    status: int
    cause: str


class Exited(NamedTuple):
    exits: tuple[Exit, ...]


class StopRequested(NamedTuple):
    """`informed` holds the ranks that got the signal from the terminal already."""

    signal: int
    informed: frozenset[int] = frozenset()
    status: int = 0


class Replanned(NamedTuple):
    wanted: frozenset[int]
    stale: frozenset[int]


class Tick(NamedTuple):
    """Time has passed."""


class Serving(NamedTuple):
    """These starting workers accept connections, or are taken to be ready."""

    ranks: frozenset[int]


class Drained(NamedTuple):
    """No connection waits for these draining workers."""

    ranks: frozenset[int]


class HungUp(NamedTuple):
    """HUP has been relayed. A worker that dies of it ends the launch, whatever the restart policy."""


class PortShared(NamedTuple):
    """The launcher has begun to steer the connections to a port."""


class Spawn(NamedTuple):
    rank: int
    late: bool


class Send(NamedTuple):
    rank: int
    signal: int


class Report(NamedTuple):
    message: str
    error: bool = False
    rank: int | None = None  # the worker that is to blame


Event = Exited | StopRequested | Replanned | HungUp | PortShared | Serving | Drained | Tick
Action = Spawn | Send | Report

_ALIVE = Phase.STARTING, Phase.RUNNING, Phase.DRAINING, Phase.STOPPING


def begin(policy: Policy, ranks: frozenset[int]) -> State:
    return State(policy, {rank: Slot() for rank in sorted(ranks)}, ranks)


def next_wake(state: State, now: float) -> float:
    """Return when the next Tick is due."""
    deadlines = [slot.deadline for slot in state.slots.values()]
    if state.ranks(Phase.STARTING, Phase.DRAINING):
        deadlines.append(now + POLL)
    return min(deadlines, default=inf)


def step(state: State, event: Event, now: float) -> tuple[State, list[Action]]:
    """Apply an event, then move the actual workers toward the wanted ones."""
    turn = _Turn(state, now)
    if isinstance(event, Exited):
        for ending in event.exits:
            turn.exited(ending)
    elif isinstance(event, StopRequested):
        turn.stop_requested(event)
    elif isinstance(event, Replanned):
        turn.replanned(event)
    elif isinstance(event, HungUp):
        turn.state = turn.state._replace(hung_up=True)
    elif isinstance(event, PortShared):
        turn.state = turn.state._replace(drains=True)
    elif isinstance(event, Serving):
        turn.serving(event.ranks)
    elif isinstance(event, Drained):
        turn.drained(event.ranks)
    else:
        turn.tick()
    turn.roll()
    return turn.state, turn.actions


def describe(signal: int) -> str:
    try:
        return Signals(signal).name
    except ValueError:
        return f"signal {signal}"


class _Turn:
    """A scratch copy of the state, which one step edits."""

    def __init__(self, state: State, now: float) -> None:
        self.slots = dict(state.slots)
        self.state = state._replace(slots=self.slots)
        self.policy = state.policy
        self.now = now
        self.actions: list[Action] = []

    def enter(self, rank: int, phase: Phase, deadline: float = inf) -> None:
        self.slots[rank] = self.slots[rank]._replace(phase=phase, since=self.now, deadline=deadline)

    def exited(self, ending: Exit) -> None:
        rank, slot = ending.rank, self.slots[ending.rank]
        self.enter(rank, Phase.DONE)
        if self.state.stop_deadline is not None:
            self.state = self.state._replace(status=self.state.status or ending.status)
            if ending.status not in (0, 128 + slot.signal, 128 + SIGPIPE, 128 + SIGHUP):
                self.actions.append(Report(f"worker {rank} {ending.cause}", error=True, rank=rank))
        elif rank not in self.state.wanted:
            del self.slots[rank]
        elif slot.phase in (Phase.DRAINING, Phase.STOPPING):
            self.slots[rank] = Slot(deadline=self.now, late=True)
        elif self.state.hung_up and ending.status == 128 + SIGHUP:
            self.fail(ending, "")
        elif self.policy.restart == "always" or (self.policy.restart == "on-failure" and ending.status):
            self.restart(ending, slot)
        elif ending.status:
            self.fail(ending, "")

    def restart(self, ending: Exit, slot: Slot) -> None:
        if self.now - slot.spawned >= HEALTHY_AFTER:
            slot = slot._replace(restarts=0, failures=0)
        restarts = slot.restarts
        failures = slot.failures + 1 if ending.status else 0
        if self.policy.max_restarts is None:
            exhausted = failures > DEFAULT_MAX_RESTARTS
        else:
            exhausted = restarts >= self.policy.max_restarts
        if exhausted:
            if ending.status:
                self.fail(ending, " and keeps failing (see --max-restarts)")
            return
        delay = min(self.policy.restart_delay * 2 ** min(restarts, 30), max(MAX_BACKOFF, self.policy.restart_delay))
        self.slots[ending.rank] = Slot(
            deadline=self.now + delay, restarts=restarts + 1, failures=failures, last_status=ending.status, late=True
        )
        self.actions.append(Report(f"worker {ending.rank} {ending.cause}; restarting it in {delay:g} s"))

    def fail(self, ending: Exit, detail: str) -> None:
        if ending.status != 128 + SIGPIPE:  # A reader that has seen enough is no news.
            others = "; stopping the others" if self.state.ranks(*_ALIVE) else ""
            message = f"worker {ending.rank} {ending.cause}{detail}{others}"
            self.actions.append(Report(message, error=True, rank=ending.rank))
        self.state = self.state._replace(status=ending.status)
        self.stop_all(SIGTERM, frozenset(), drain_limit=0.5)

    def stop_requested(self, event: StopRequested) -> None:
        again = event.signal == SIGINT and self.state.interrupted
        self.state = self.state._replace(
            stop_requested=True,
            interrupted=self.state.interrupted or event.signal == SIGINT,
            status=self.state.status or event.status,
        )
        if self.state.stop_deadline is None:
            if any(slot.phase is Phase.WAITING and not slot.late for slot in self.slots.values()):
                # Work that never began must not look like work that succeeded.
                self.state = self.state._replace(status=self.state.status or 128 + event.signal)
            self.stop_all(event.signal, event.informed, drain_limit=self.policy.grace * DRAIN_PART)
            return
        for rank in sorted(self.state.ranks(*_ALIVE)):
            if self.slots[rank].phase is Phase.DRAINING:
                self.signal(rank)
            if rank not in event.informed and self.slots[rank].deadline == inf:
                self.enter(rank, Phase.STOPPING, self.now + self.policy.grace)
            if again:
                self.actions.append(Send(rank, SIGKILL))
            elif rank not in event.informed:
                self.actions.append(Send(rank, event.signal))

    def stop_all(self, signal: int, informed: frozenset[int], drain_limit: float) -> None:
        self.state = self.state._replace(stop_deadline=self.now + self.policy.grace)
        for rank, slot in self.slots.items():
            if slot.phase is Phase.WAITING:
                self.enter(rank, Phase.DONE)
                self.state = self.state._replace(status=self.state.status or slot.last_status)
            elif slot.phase not in (Phase.STOPPING, Phase.DONE):
                self.slots[rank] = slot._replace(signal=signal)
                if rank in informed:
                    self.enter(rank, Phase.STOPPING)  # No deadline: in a debugger, Ctrl-C only pauses.
                else:
                    self.retire(rank, drain_limit)

    def retire(self, rank: int, drain_limit: float) -> None:
        if self.state.drains:
            self.enter(rank, Phase.DRAINING, self.now + drain_limit)
        else:
            self.signal(rank)

    def signal(self, rank: int) -> None:
        deadline = self.state.stop_deadline
        if deadline is None:
            deadline = self.now + self.policy.grace
        self.enter(rank, Phase.STOPPING, deadline)
        self.actions.append(Send(rank, self.slots[rank].signal))

    def replanned(self, event: Replanned) -> None:
        self.state = self.state._replace(wanted=event.wanted)
        for rank in sorted(event.wanted | self.slots.keys()):
            slot = self.slots.get(rank)
            if slot is None:
                self.slots[rank] = Slot(deadline=self.now, late=True)
            elif rank in event.wanted:
                self.slots[rank] = slot._replace(stale=rank in event.stale)
            elif slot.phase in (Phase.WAITING, Phase.DONE):
                del self.slots[rank]
            elif slot.phase in (Phase.STARTING, Phase.RUNNING):
                self.retire(rank, self.policy.grace)

    def serving(self, ranks: frozenset[int]) -> None:
        for rank in ranks & self.state.ranks(Phase.STARTING):
            self.enter(rank, Phase.RUNNING)

    def drained(self, ranks: frozenset[int]) -> None:
        for rank in sorted(ranks & self.state.ranks(Phase.DRAINING)):
            if self.now >= self.slots[rank].since + SETTLE:
                self.signal(rank)

    def tick(self) -> None:
        room = SPAWNS_PER_STEP
        for rank, slot in self.slots.items():
            due = self.now >= slot.deadline
            if slot.phase is Phase.WAITING and due and room:
                room -= 1
                self.slots[rank] = slot._replace(spawned=self.now, stale=False)
                if slot.late:
                    self.enter(rank, Phase.STARTING, self.now + self.policy.ready_timeout)
                else:
                    self.enter(rank, Phase.RUNNING)
                self.actions.append(Spawn(rank, slot.late))
            elif slot.phase is Phase.STARTING and due:
                self.enter(rank, Phase.RUNNING)
                waited = f"worker {rank} does not serve after {self.policy.ready_timeout:g} s"
                self.actions.append(Report(f"{waited}; going on (see --ready-timeout)"))
            elif slot.phase is Phase.DRAINING and due:
                self.signal(rank)
            elif slot.phase is Phase.STOPPING and due:
                self.enter(rank, Phase.STOPPING)
                message = f"worker {rank} is still running after {self.policy.grace:g} s; killing it (see --grace)"
                self.actions += [Report(message), Send(rank, SIGKILL)]

    def roll(self) -> None:
        """Replace one outdated worker at a time, and only while all the others serve."""
        calm = all(slot.phase in (Phase.RUNNING, Phase.DONE) for slot in self.slots.values())
        stale = [rank for rank, slot in self.slots.items() if slot.stale and slot.phase is Phase.RUNNING]
        if calm and stale:
            self.retire(min(stale), self.policy.grace)
