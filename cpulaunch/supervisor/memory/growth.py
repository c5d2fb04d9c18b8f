"""Follow one worker's memory while it loads."""

from cpulaunch.host import sizes
from cpulaunch.planning.fitting import Size
from cpulaunch.supervisor.memory.admission import Loader

_LEAST_GROWTH = 1 << 20


class Growth:
    """Reads the cheap counters at each look, and corrects them for shared pages when the processes change."""

    def __init__(self, pid: int, is_forked: bool, now: float) -> None:
        self.pid = pid
        self._is_forked = is_forked
        self._pids: list[int] = []
        self._shared = self._most_files = self._size_at_rest = 0
        self._looked_at = now
        self.loader = Loader()
        self.has_grown = False  # since the look before
        self.has_run = 0.0  # seconds, pauses aside

    def look(self, pids: list[int], now: float, *, is_paused: bool = False, exactly: bool = False) -> None:
        seen, before = sizes.resident(pids), self.loader
        if exactly or pids != self._pids:
            may_share = exactly or self._is_forked or len(pids) > 1
            shared = max(0, seen.unreclaimable - sizes.own(pids, self._is_forked)) if may_share else 0
            if pids == self._pids:  # The peak so far has counted these pages too.
                before = before._replace(peak=before.peak - max(0, shared - self._shared))
            self._pids, self._shared = pids, shared
        self._most_files = max(self._most_files, seen.files)
        size = max(0, seen.unreclaimable - self._shared)
        peak = max(before.peak, size, seen.highest - self._most_files - self._shared)
        passed, self._looked_at = 0.0 if is_paused else now - self._looked_at, now
        still_for = before.still_for + passed
        if size > self._size_at_rest + max(_LEAST_GROWTH, size // 100):
            self._size_at_rest, still_for = size, 0.0
        self._size_at_rest = min(self._size_at_rest, size)
        self.loader, self.has_grown = Loader(size, peak, still_for), size > before.size
        self.has_run += passed

    @property
    def size(self) -> Size:
        return Size(self.loader.size, self.loader.peak)
