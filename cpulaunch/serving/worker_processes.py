"""What the ports need to know of the supervisor's processes."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from cpulaunch.core.supervision import SlotId
from cpulaunch.host import network, processes

_COMPUTING = 0.25  # of one CPU


class WorkerProcesses(Protocol):
    """Each worker's process and its descendants."""

    def pids_of(self, key: SlotId) -> list[int]:
        """List a worker's processes as of the last refresh, oldest first."""

    def refresh(self) -> Mapping[int, SlotId]:
        """Look again, and return the slot of each process."""


class Activity(NamedTuple):
    """A glance at a worker. Two of them show whether it is at work, although it does not answer."""

    at: float
    cpu_seconds: float
    sockets: frozenset[int]

    @classmethod
    def of(cls, pids: list[int], now: float) -> "Activity":
        sockets = frozenset(inode for pid in pids for inode in network.visible_sockets(pid))
        return cls(now, sum(map(processes.cpu_seconds, pids)), sockets)

    def computed_since(self, before: "Activity") -> bool:
        return self.cpu_seconds - before.cpu_seconds > _COMPUTING * (self.at - before.at)

    def accepted_since(self, before: "Activity") -> bool:
        return bool(self.sockets - before.sockets)

    def closed_since(self, before: "Activity") -> bool:
        return bool(before.sockets - self.sockets)
