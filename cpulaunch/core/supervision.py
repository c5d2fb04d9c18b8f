"""The state of a supervised launch. supervisor/lifecycle.py alone changes it; the rest only read it."""

from collections.abc import Mapping
from enum import Enum, auto
from signal import SIGTERM
from typing import NamedTuple

RESTART_POLICIES = ("no", "on-failure", "always")
DEFAULT_MAX_RESTARTS = 5
SETTLE = 0.2  # time for a connection that was just accepted to deliver its request
POLL = 0.05


class Phase(Enum):
    """Where one rank is in its life."""

    WAITING = auto()  # to be spawned at its deadline
    STARTING = auto()  # a late arrival that does not serve yet
    RUNNING = auto()
    DRAINING = auto()  # takes no new connections; its signal comes next
    STOPPING = auto()  # signalled; KILL comes at its deadline
    DONE = auto()


class Policy(NamedTuple):
    """The user's choices about supervision. Each field is the option of the same name."""

    supervise: bool = False
    grace: float = 8.0
    signal_group: bool = False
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
    hung_up: bool = False
    status: int = 0
    drains: bool = False  # workers share a port, so each empties its queue before it is signalled

    @property
    def stopping(self) -> bool:
        return self.stop_deadline is not None

    @property
    def finished(self) -> bool:
        return all(slot.phase is Phase.DONE for slot in self.slots.values())

    @property
    def steady(self) -> bool:
        """Whether each wanted rank, and no other, has served or ended under the present plan."""
        for rank, slot in self.slots.items():
            if slot.phase is Phase.DONE:
                continue
            has_run = slot.phase is Phase.RUNNING or slot.restarts > 0
            if rank not in self.wanted or slot.stale or not has_run:
                return False
        return True

    def ranks(self, *phases: Phase) -> frozenset[int]:
        return frozenset(rank for rank, slot in self.slots.items() if slot.phase in phases)
