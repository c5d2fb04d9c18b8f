"""The state of a supervised launch. The lifecycle alone changes it; the rest only read it."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from signal import SIGTERM
from typing import NamedTuple

RESTART_POLICIES = ("no", "on-failure", "always")
REPLACEMENTS = ("overlap", "stop-first")
STARTS = ("together", "in-turn")
DEFAULT_MAX_RESTARTS = 5
HEALTHY_AFTER = 30.0  # a run this long ends a crash loop
SETTLE = 0.2  # time for a connection that was just accepted to deliver its request
POLL = 0.05
SHORT_GRACE = 8.0
DRAIN_PART = 0.75  # of a stop, at most, goes to the requests that are under way before a worker gets its signal

# Names a slot. A rank will not do: while a successor starts beside its predecessor, the two have the same.
SlotId = int


class Phase(Enum):
    """Where a slot's worker is in its life."""

    WAITING = auto()  # to be spawned at its deadline
    STARTING = auto()  # has not served yet
    RUNNING = auto()
    DRAINING = auto()  # takes no new connections; its signal comes next
    STOPPING = auto()  # signalled; KILL comes at its deadline
    DONE = auto()


UP = Phase.STARTING, Phase.RUNNING
LEAVING = Phase.DRAINING, Phase.STOPPING


class Policy(NamedTuple):
    """The user's choices about supervision. Each field is the option of the same name."""

    supervise: bool = False
    grace: float | None = None
    drain_timeout: float = 300.0
    signal_group: bool = False
    restart: str = "no"
    max_restarts: int | None = None
    restart_delay: float = 0.1
    ready_timeout: float = 600.0
    replace: str | None = None
    max_memory: int | None = None
    keep_going: bool = False
    ready_after: float | None = None
    start: str | None = None

    @property
    def short_grace(self) -> float:
        """The time from the signal to KILL, in a stop that the launcher has begun by itself."""
        return SHORT_GRACE if self.grace is None else self.grace

    @property
    def stop_wait(self) -> float:
        """How long a stop waits for what may never end: a queue, a stream, or a connection that is kept alive."""
        return self.short_grace * DRAIN_PART

    @property
    def requested_grace(self) -> float:
        """The time to KILL in a stop that a signal has asked for. Docker and systemd send a KILL of their own."""
        return max(SHORT_GRACE, self.drain_timeout) if self.grace is None else self.grace

    @property
    def time_to_serve(self) -> float:
        """With a timeout of 0, `--health` or `--notify` is still waited for, and that wait must end too."""
        return (self.ready_after or 0.0) + (self.ready_timeout or Policy().ready_timeout)


class Slot(NamedTuple):
    """The place of one worker, which a restart fills again."""

    rank: int
    phase: Phase = Phase.WAITING
    since: float = 0.0
    deadline: float = 0.0
    spawned: float = 0.0
    serves: bool = False
    restarts: int = 0  # in a row
    failures: int = 0  # in a row
    last_status: int = 0
    late: bool = False  # joins a launch that is already running
    signal: int = SIGTERM
    stale: bool = False  # the present change is to replace it
    on_trial: bool = False  # a change that has not succeeded started it, so its failure does not end the launch
    replaces: SlotId | None = None  # the predecessor that runs on until this one serves
    must_serve: bool = False  # it has served, or takes the place of one that has, so its work is never finished
    starts_again: bool = False  # it is leaving for want of memory, and its first start is to be repeated


class Change(NamedTuple):
    """A `scale`, a `reload` or another replacement of workers, under way."""

    wanted: frozenset[int]
    overlap: bool = False
    failure: str | None = None
    cut_short: frozenset[int] = frozenset()  # the ranks whose old worker has outlasted --drain-timeout


class State(NamedTuple):
    """The whole launch."""

    policy: Policy
    slots: Mapping[SlotId, Slot]
    wanted: frozenset[int]  # the ranks; a change's own count only once it has succeeded
    next_id: SlotId
    change: Change | None = None
    stop_deadline: float | None = None
    stop_requested: bool = False
    grace: float = 0.0  # of the stop
    interrupted: bool = False
    hung_up: bool = False
    status: int = 0
    failed: tuple[tuple[int, int], ...] = ()  # the rank and status of each failure that --keep-going has passed over
    drains: bool = False  # workers have a port, so the requests that are under way delay their signal
    has_served: bool = False  # all of them have, at once
    must_serve: bool = False  # the launch has --health or --request, so every worker is a server

    @property
    def stopping(self) -> bool:
        return self.stop_deadline is not None

    @property
    def has_not_begun(self) -> bool:
        return all(slot.phase is Phase.WAITING and not slot.late for slot in self.slots.values())

    @property
    def finished(self) -> bool:
        return all(slot.phase is Phase.DONE for slot in self.slots.values())

    @property
    def serving(self) -> frozenset[SlotId]:
        return frozenset(key for key, slot in self.slots.items() if slot.serves)

    @property
    def all_serve(self) -> bool:
        return not self.stopping and self.wanted <= {self.slots[key].rank for key in self.serving}

    @property
    def is_ready(self) -> bool:
        """Whether clients should come. After the first start, one worker that serves is enough."""
        return self.has_served and bool(self.serving)

    def ids(self, *phases: Phase) -> frozenset[SlotId]:
        return frozenset(key for key, slot in self.slots.items() if slot.phase in phases)


class Traffic(NamedTuple):
    """Requests that wait, that each worker has in hand, and that were turned away."""

    queued: int = 0
    active: Mapping[SlotId, int] = {}
    rejected: int = 0


class Connection(NamedTuple):
    """When a worker's connection last carried data, in seconds ago. Until it has, that is its age."""

    last_sent: float
    last_received: float
    has_sent: bool = True
    has_received: bool = True


class Held(NamedTuple):
    """The connections that a worker has accepted, and whether the process that has them survives a TERM."""

    connections: Sequence[Connection] = ()
    handles_term: bool = False


def in_a_row(count: int, lived: float) -> int:
    """Return how many of a process's earlier ends still count toward a crash loop, after a run of `lived` seconds."""
    return 0 if lived >= HEALTHY_AFTER else count
