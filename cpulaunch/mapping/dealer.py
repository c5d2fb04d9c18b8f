"""Give each worker its next lines when it has read the last, and end its input when there are no more."""

from collections.abc import Callable, Iterable

from cpulaunch.mapping import rules
from cpulaunch.mapping.lines import Lines
from cpulaunch.mapping.retries import Group, Retries
from cpulaunch.mapping.source import Source
from cpulaunch.mapping.spool import Queue
from cpulaunch.mapping.worker import Worker

LOOK_INTERVAL = 0.1  # A worker that leaves a line unread for this long is busy.
_LONGEST_WAIT_FOR_LOADING = 5.0  # after which the other workers no longer leave one its turn


class Dealer:
    """Deals the input's lines to the ordinary workers, and the groups of retries.py to workers of their own."""

    def __init__(self, source: Source, retries: Retries, spool_folder: str, on_empty: Callable[[Lines], None]) -> None:
        self._source = source
        self._retries = retries
        self._on_empty = on_empty
        self._ordinary: set[Worker] = set()
        self._hungry: list[Worker] = []  # The one that has waited longest is first.
        self.group_of: dict[Worker, Group] = {}
        self.returned = Queue(spool_folder)  # lines that a worker was given and did not read

    def add(self, worker: Worker) -> None:
        self._ordinary.add(worker)
        self._hungry.append(worker)

    def on_hungry(self, worker: Worker) -> None:
        self._hungry.append(worker)

    def remove(self, worker: Worker) -> None:
        self._ordinary.discard(worker)
        if worker in self._hungry:
            self._hungry.remove(worker)

    @property
    def has_waiting_lines(self) -> bool:
        return bool(self.returned.length or self._retries.groups or self._source.waiting)

    def workers_wanted(self, most: int) -> int:
        """Return how many more workers would get something to do."""
        if not self._source.is_used_up:
            return most
        unused = sum(not worker.given for worker in self._ordinary)
        return max(0, self.returned.length + len(self._retries.groups) - unused)

    def deal(self) -> None:
        self._pass_empty_lines()
        # A worker that has answered all its lines is known to be idle, so it comes first.
        for worker in sorted(self._hungry, key=lambda worker: not (worker.answered and worker.is_level)):
            self._serve(worker)
        for worker in self._hungry[:]:
            if worker in self.group_of or (worker.read and self._is_all_read()):
                self.remove(worker)
                worker.close_input()

    def _pass_empty_lines(self) -> None:
        if (lines := self._source.take_empty()).length:
            self._on_empty(lines)

    def _serve(self, worker: Worker) -> None:
        if not worker.given and worker in self._ordinary and (new := self._retries.next_group()):
            self._ordinary.remove(worker)
            self.group_of[worker] = new
        group = self.group_of.get(worker)
        queue = group.lines if group else self.returned
        waiting = queue.length + (0 if group else len(self._source.waiting))
        if not waiting or (not group and rules.must_wait(worker.intake, (other.intake for other in self._ordinary))):
            return
        size = rules.portion_size(
            worker.read, worker.last_size, worker.seconds_to_read, waiting, len(self._ordinary) or 1
        )
        self._hungry.remove(worker)
        worker.give(queue if queue.length else self._source, size)
        self._pass_empty_lines()

    def _is_all_read(self) -> bool:
        """Return whether no line is left that an ordinary worker could still get."""
        is_dealt = self._source.is_used_up and not self.returned.length
        return is_dealt and not any(worker.has_movable_lines for worker in self._ordinary)

    def look_for_busy_workers(self, paused: Iterable[Worker], now: float) -> None:
        """Take back the lines that wait for a busy worker, if another worker has run out."""
        for worker in paused:
            worker.has_been_busy = True
        first_read = min((worker.first_read_at for worker in self._ordinary), default=now)
        has_run_out = self._hungry and not (self._source.waiting or self.returned.length)
        for worker in [one for one in self._ordinary if one.given > one.read and now >= one.offered_at + LOOK_INTERVAL]:
            worker.has_been_busy |= worker.read > 0 or now >= first_read + _LONGEST_WAIT_FOR_LOADING
            if has_run_out:
                self.returned.append(worker.take_back())
