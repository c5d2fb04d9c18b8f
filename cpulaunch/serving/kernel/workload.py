"""Count what one worker has to do, from the kernel's figures."""

from collections.abc import Mapping, Sequence

from cpulaunch.core.supervision import Connection
from cpulaunch.host import network
from cpulaunch.serving.kernel import least_busy
from cpulaunch.serving.sockets.worker_socket import WorkerSocket


class Workload:
    """One worker's load. Surveys of its connections are slow, so between them each new descriptor is a request."""

    def __init__(self, listening: Sequence[WorkerSocket]) -> None:
        self._listening = listening
        self._pids: list[int] = []
        self._sockets: set[int] = set()
        self._idle_descriptors = self._in_use = 0
        self.unanswered = self.queued = self.longest_queue = 0
        self.idle_at = 0.0
        self.overtaken = 0.0  # how many requests each other worker has finished since this one did, or was idle
        self._blocks_in_accept = False
        self.is_hidden = False  # as the descriptors of another user's process are

    @property
    def load(self) -> float:
        return least_busy.load(self.unanswered, self.queued, self._in_use, self.overtaken, self.longest_queue)

    def list_sockets(self, pids: Sequence[int]) -> None:
        """Begin a survey. Only the processes that hold a listening socket can accept connections."""
        self._pids, self._sockets, self._idle_descriptors = [], set(), 0
        for pid in pids:
            quick = network.count_descriptors(pid)
            sockets, descriptors = network.sockets_and_descriptors(pid)
            if any(one.inode in sockets for one in self._listening):
                self._pids.append(pid)
                self._sockets |= sockets
                self._idle_descriptors += descriptors
                self._blocks_in_accept |= descriptors < quick == network.count_descriptors(pid)
        self.is_hidden = bool(pids) and not self._pids and network.may_hold(pids, self._listening[0].inode)

    @property
    def is_visible(self) -> bool:
        """Whether a process of the worker is seen to hold its socket, which one that is loading does not."""
        return bool(self._pids)

    def survey(self, connections: Mapping[int, Connection]) -> None:
        own = [connections[inode] for inode in self._sockets & connections.keys()]
        self._idle_descriptors -= sum(map(least_busy.is_unanswered, own))
        self._in_use = sum(map(least_busy.is_in_use, own))

    def count(self, now: float) -> int:
        """Count anew, and return by how many requests the load has risen, or if negative, fallen."""
        before = self.unanswered
        descriptors = sum(network.count_descriptors(pid, self._blocks_in_accept) for pid in self._pids)
        # Last, or one that is accepted meanwhile would count twice.
        self.queued = sum(one.queued for one in self._listening)
        self._in_use = max(0, self._in_use - max(0, self._idle_descriptors - descriptors))
        self._idle_descriptors = min(self._idle_descriptors, descriptors)
        self.unanswered = self.queued + descriptors - self._idle_descriptors
        if self.unanswered < before or not before:
            self.overtaken = 0.0
        self.idle_at = self.idle_at if self.load else now
        return self.unanswered - before
