"""What the ports need to know of the supervisor's processes."""

from collections.abc import Mapping
from typing import Protocol


class WorkerProcesses(Protocol):
    """Each worker's process and its descendants."""

    def pids_of(self, rank: int) -> list[int]:
        """List a worker's processes as of the last refresh."""

    def refresh(self) -> Mapping[int, int]:
        """Look again, and return the rank of each process."""
