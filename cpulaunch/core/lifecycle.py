"""Supervision as a pure function: `step(state, event, now)` returns the next state and what to do."""

from collections.abc import Mapping
from enum import Enum, auto
from math import inf
from signal import SIGINT, SIGKILL, SIGPIPE, SIGTERM, Signals
from typing import NamedTuple

RESTART_POLICIES = ("no", "on-failure", "always")
DEFAULT_MAX_RESTARTS = 5
MAX_BACKOFF = 10.0
HEALTHY_AFTER = 30.0  # a run this long ends a crash loop
SETTLE = 0.2  # time for a connection that was just accepted to deliver its request
DRAIN_PART = 0.75  # of the grace, at most, goes to emptying a queue; what is left in one is lost
POLL = 0.05
SPAWNS_PER_STEP = 16  # so that a stop is noticed while thousands of workers start


class Phase(Enum):
    """Where one rank is in its life."""

    WAITING = auto()  # to be spawned at its deadline
    STARTING = auto()  # a late arrival that does not serve yet
    RUNNING = auto()
    DRAINING = auto()  # takes no new connections; its signal comes next
    STOPPING = auto()  # signalled; KILL comes at its deadline
    DONE = auto()


class Policy(NamedTuple):
    """The user's choices."""

    grace: float = 8.0
    restart: str = "no"
    max_restarts: int | None = None
    restart_delay: float = 0.1
    ready_timeout: float = 30.0


class Slot(NamedTuple):
    """One rank."""

    phase: Phase = Phase.WAITING
    since: float = 0.0
    deadline: float = 0.0
    spawned: float = 0.0
    restarts: int = 0  # in a row
    failures: int = 0  # in a row
    last_status: int = 0
    stale: bool = False  # runs under an outdated plan
    late: bool = False  # joins a launch that is already serving
    signal: int = SIGTERM


class State(NamedTuple):
    """The whole launch."""

    policy: Policy
    slots: Mapping[int, Slot]
    wanted: frozenset[int]
    stop_deadline: float | None = None
    stop_requested: bool = False
    interrupted: bool = False
    status: int = 0
    drains: bool = False  # workers share a port, so each empties its queue before it is signalled

    @property
    def finished(self) -> bool:
        return all(slot.phase is Phase.DONE for slot in self.slots.values())

    @property
    def steady(self) -> bool:
        """Whether each wanted rank, and no other, has served or ended under the present plan."""
        return all(
            slot.phase is Phase.DONE
            or (rank in self.wanted and not slot.stale and (slot.phase is Phase.RUNNING or slot.restarts))
            for rank, slot in self.slots.items()
        )

    def ranks(self, *phases: Phase) -> frozenset[int]:
        return frozenset(rank for rank, slot in self.slots.items() if slot.phase in phases)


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
    """Time has passed. `settled` holds the ranks that serve and have no connection waiting."""

    settled: frozenset[int] = frozenset()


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


Event = Exited | StopRequested | Replanned | PortShared | Tick
Action = Spawn | Send | Report

_ALIVE = Phase.STARTING, Phase.RUNNING, Phase.DRAINING, Phase.STOPPING


def begin(policy: Policy, ranks: frozenset[int]) -> State:
    return State(policy, {rank: Slot() for rank in sorted(ranks)}, ranks)


def next_wake(state: State, now: float) -> float:
    """Return when the next Tick is due."""
    polled = Phase.STARTING, Phase.DRAINING
    return min((now + POLL if slot.phase in polled else slot.deadline for slot in state.slots.values()), default=inf)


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
    elif isinstance(event, PortShared):
        turn.state = turn.state._replace(drains=True)
    else:
        turn.tick(event.settled)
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
            if ending.status not in (0, 128 + slot.signal, 128 + SIGPIPE):
                self.actions.append(Report(f"worker {rank} {ending.cause}", error=True))
        elif rank not in self.state.wanted:
            del self.slots[rank]
        elif slot.phase in (Phase.DRAINING, Phase.STOPPING):
            self.slots[rank] = Slot(deadline=self.now, late=True)
        elif self.policy.restart == "always" or (self.policy.restart == "on-failure" and ending.status):
            self.restart(ending, slot)
        elif ending.status:
            self.fail(ending, "")

    def restart(self, ending: Exit, slot: Slot) -> None:
        restarts, failures = (0, 0) if self.now - slot.spawned >= HEALTHY_AFTER else (slot.restarts, slot.failures)
        failures = failures + 1 if ending.status else 0
        limit = self.policy.max_restarts
        if failures > DEFAULT_MAX_RESTARTS if limit is None else restarts >= limit:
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
            self.actions.append(Report(f"worker {ending.rank} {ending.cause}{detail}{others}", error=True))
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
            if again or rank not in event.informed:
                self.actions.append(Send(rank, SIGKILL if again else event.signal))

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
        stop_deadline = self.state.stop_deadline
        self.enter(rank, Phase.STOPPING, self.now + self.policy.grace if stop_deadline is None else stop_deadline)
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

    def tick(self, settled: frozenset[int]) -> None:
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
            elif slot.phase is Phase.STARTING and (due or rank in settled):
                self.enter(rank, Phase.RUNNING)
                if rank not in settled:
                    waited = f"worker {rank} does not serve after {self.policy.ready_timeout:g} s"
                    self.actions.append(Report(f"{waited}; going on (see --ready-timeout)"))
            elif slot.phase is Phase.DRAINING and (due or (rank in settled and self.now >= slot.since + SETTLE)):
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
