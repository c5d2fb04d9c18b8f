"""What the lifecycle is told, and what it answers."""

from signal import Signals
from typing import NamedTuple

from cpulaunch.core.supervision import Change, SlotId


class Exit(NamedTuple):
    """A worker's end. `status` is 128+n after signal n."""

    slot: SlotId
    status: int
    cause: str
    unanswered: int = 0
    is_for_memory: bool = False
    is_repeated: bool | None = None  # whether the worker starts again, if a feeder has decided that


class Exited(NamedTuple):
    exits: tuple[Exit, ...]


class StopRequested(NamedTuple):
    """A signal has asked for a stop, or with a `status`, the launcher has a reason of its own for one.

    `informed` holds the workers that got the signal from the terminal already. `killed` get no grace.
    """

    signal: int
    informed: frozenset[SlotId] = frozenset()
    status: int = 0
    killed: frozenset[SlotId] = frozenset()


class StartOver(NamedTuple):
    """In the first start, end every worker. Those of the `wanted` ranks start again, and `killed` get no grace."""

    wanted: frozenset[int]
    killed: frozenset[SlotId]


class HungUp(NamedTuple):
    """HUP has been passed to the workers. A worker that dies of it ends the launch, whatever the restart policy."""


class ChangeRequested(NamedTuple):
    """Begin a change, while no other is under way. Each is answered by exactly one ChangeEnded."""

    change: Change
    stale: frozenset[SlotId]


class ChangeGivenUp(NamedTuple):
    """The change that is under way is no longer wanted."""

    reason: str


class PortKnown(NamedTuple):
    """The launcher knows of a port, on which it can see the requests that are under way."""


class Serving(NamedTuple):
    """These workers serve now, and no others."""

    slots: frozenset[SlotId]
    are_servers: bool = True  # False if all that shows it is a port of their own, which a batch job may have too


class Drained(NamedTuple):
    """These draining workers have no request left to answer."""

    slots: frozenset[SlotId]


class Paused(NamedTuple):
    """The launch, or only these workers, stood still for this long, which no worker is to blame for."""

    seconds: float
    slots: frozenset[SlotId] | None = None


class Tick(NamedTuple):
    """Time has passed. Workers of the `held` ranks cannot be started yet."""

    held: frozenset[int] = frozenset()


class Spawn(NamedTuple):
    slot: SlotId


class Send(NamedTuple):
    slot: SlotId
    signal: int


class Report(NamedTuple):
    message: str
    event: str
    rank: int | None = None
    error: bool = False


class ChangeStopped(NamedTuple):
    """A change has failed. With `rolls_back`, the earlier plan holds again."""

    blamed: SlotId | None
    rolls_back: bool


class ChangeEnded(NamedTuple):
    """The last worker that the change has retired is gone."""

    failure: str | None
    cut_short: frozenset[int] = frozenset()


Event = (
    Exited
    | StopRequested
    | StartOver
    | HungUp
    | ChangeRequested
    | ChangeGivenUp
    | PortKnown
    | Serving
    | Drained
    | Paused
    | Tick
)
Action = Spawn | Send | Report | ChangeStopped | ChangeEnded


def describe(signal: int) -> str:
    try:
        return Signals(signal).name
    except ValueError:
        return f"signal {signal}"
