"""`--max-memory`: choose a worker that has outgrown it, without falling into a loop of replacements."""

import time
from collections.abc import Mapping

from cpulaunch.console import Console
from cpulaunch.core.model import mebibytes
from cpulaunch.core.supervision import Phase, SlotId, State
from cpulaunch.host import processes, sizes
from cpulaunch.serving import advice
from cpulaunch.serving.readiness.judge import Verdict
from cpulaunch.supervisor.processes.descendants import Descendants

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0
_CALM = 60.0  # a rank that needs no replacement for this long past its pause starts afresh
_REST = 50  # times as long as the last measuring took
_LONGEST_REST = 5.0


class Recycling:
    """Measures each worker when it first serves, and then at every periodic check."""

    def __init__(self, limit: int, descendants: Descendants, console: Console) -> None:
        self._limit = limit
        self._descendants = descendants
        self._console = console
        self._limits: dict[SlotId, int] = {}
        self._pauses: dict[int, tuple[float, float]] = {}  # by rank: the length of its last pause, and its end
        self._warned = self._has_refused = False
        self._next_look = 0.0

    def _size(self, key: SlotId) -> int:
        """Return a worker's size. The proportional size is slow to read, so only one that may be too large has it."""
        pids = self._descendants.pids_of(key)
        resident = sum(map(processes.resident_bytes, pids))
        return sizes.proportional(pids) if resident > self._limit else resident

    def measure_fresh(self, state: State) -> None:
        """Set each new worker's limit. One that starts above it may double, since a successor would be as large."""
        running = state.ids(Phase.RUNNING)
        self._limits = {key: limit for key, limit in self._limits.items() if key in running}
        for key in running - self._limits.keys():
            self._descendants.refresh_if_stale()
            size = self._size(key)
            self._limits[key] = self._limit if size <= self._limit else 2 * size
            if size > self._limit and not self._warned:
                self._warned = True
                self._console.warn(
                    f"worker {state.slots[key].rank} starts with {mebibytes(size)}, more than --max-memory, so such "
                    "workers are replaced only once they have doubled; raise the limit",
                    "memory-at-start",
                    state.slots[key].rank,
                )

    def choose(self, state: State, verdicts: Mapping[SlotId, Verdict], now: float) -> SlotId | None:
        """Return the largest worker that is over its limit and may be replaced now."""
        if now < self._next_look:
            return None
        began = time.thread_time()
        measured = {key: self._size(key) for key in verdicts}
        self._next_look = now + min(_REST * (time.thread_time() - began), _LONGEST_REST)
        if not all(verdict.can_be_replaced for verdict in verdicts.values()):
            if not self._has_refused and max(measured.values()) > self._limit:
                self._has_refused = True
                self._console.warn(
                    f"a worker is past --max-memory, but is not replaced: {advice.UNKNOWN}", advice.UNKNOWN.code
                )
            return None
        for key in sorted(self._limits.keys() & state.ids(Phase.RUNNING), key=measured.__getitem__, reverse=True):
            rank = state.slots[key].rank
            pause, pause_ends = self._pauses.get(rank, (0.0, now - _CALM))
            if measured[key] <= self._limits[key] or now < pause_ends:
                continue
            pause = _FIRST_PAUSE if now >= pause_ends + _CALM else min(2 * pause, _LONGEST_PAUSE)
            self._pauses[rank] = pause, now + pause
            message = (
                f"worker {rank} has grown to {mebibytes(measured[key])} of memory, past --max-memory; replacing it"
            )
            self._console.warn(message, "recycling", rank)
            return key
        return None
