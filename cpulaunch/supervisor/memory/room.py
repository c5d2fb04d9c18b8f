"""What is known of the launch's memory: the limit, each worker's size, and whether a change has room."""

import time
from collections.abc import Set as AbstractSet

from cpulaunch.core.model import Memory, mebibytes
from cpulaunch.core.supervision import LEAVING, UP, SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import processes, sizes
from cpulaunch.host.memory import certain, is_of_cgroup, named_bytes
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import python_command
from cpulaunch.linux import oom_score
from cpulaunch.planning import fitting
from cpulaunch.planning.fitting import Size
from cpulaunch.supervisor.processes.descendants import Descendants
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.replanning import CurrentPlan


class Growth:
    """Adds up what a worker has taken while it loads, and remembers the most."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.size = self.peak = self._most_files = 0

    def add(self, taken: int, seen: sizes.Resident) -> None:
        self.size += taken
        self._most_files = max(self._most_files, seen.files)
        highest = seen.highest - self._most_files  # This catches a peak between two looks, but counts shared pages.
        self.peak = max(self.peak, self.size, min(highest, highest - seen.unreclaimable + self.size))


class Room:
    """Measures workers as they load, and estimates a new worker's memory from the last one that loaded."""

    def __init__(self, current: CurrentPlan, workers: Workers, descendants: Descendants) -> None:
        self._current, self._workers, self._descendants = current, workers, descendants
        self._held: dict[int, int] = {}  # what each worker's processes held at the last look, by its pid
        self._in_shm = self._high = 0
        self.loading: dict[SlotId, Growth] = {}
        self.last_seen: Memory | None = None
        self.taken = 0  # by all the workers, since the last time that none ran
        self.grew_at = 0.0  # when they last reached a new high, or one of them began or finished loading
        self.busy = self._cpu = 0.0  # the CPU seconds of those that load: since then, and until then
        self.size: Size | None = None
        self.has_run_out = False  # a new worker has, so it is larger than `size`

    def left_behind(self) -> int:
        """Return the whole MiB that the workers have added to named files in /dev/shm, which outlive them."""
        return max(0, min(named_bytes() - self._in_shm, self.taken)) >> 20 << 20

    @property
    def peak(self) -> int:
        return self.size.peak if self.size else 0

    @property
    def could_preload(self) -> bool:
        settings, job = self._current.prepared.settings, self._current.prepared.jobs[0]
        is_barred = settings.program.preload or settings.plain or settings.environment.no_python_hook
        return not is_barred and python_command.read(job.command, job.environ) is not None

    def look(self, state: State, paused: AbstractSet[SlotId], now: float) -> Memory | None:
        """Read the limit, and divide the rise in its use among the workers that load."""
        pids = {key: pid for key in state.ids(*UP) if (pid := self._workers.pid_of(key))}
        new = {key: Growth(pid) for key, pid in pids.items() if pid not in self._held}
        self.loading = {key: growth for key, growth in self.loading.items() if pids.get(key) == growth.pid} | new
        self._descendants.refresh_if_stale()
        seen = {key: sizes.resident(self._descendants.pids_of(key)) for key in pids}
        before, self.last_seen = self.last_seen, certain(Sysroot(), self._current.cgroups())
        rises = {key: seen[key].unreclaimable - self._held.get(pid, 0) for key, pid in pids.items()}
        rises |= dict.fromkeys(new if self._current.prepared.forks else (), 0)  # Those pages are the template's.
        running = self.loading.keys() - paused
        # What no process shows, such as files in tmpfs, is seen only in a cgroup from which no worker is leaving.
        if before and self.last_seen and before.source == self.last_seen.source and is_of_cgroup(before):
            rest = self.last_seen.used - before.used - sum(rises.values())
            if not (state.ids(*LEAVING) or self._held.keys() - pids.values()):
                rises |= {key: rises[key] + rest // len(running) for key in running}
        self._held = {pid: seen[key].unreclaimable for key, pid in pids.items()}
        self.taken += sum(rises.values())
        if not pids:
            self.taken, self._in_shm = 0, named_bytes()
        for key, growth in self.loading.items():
            growth.add(rises[key], seen[key])
            if state.slots[key].on_trial or (self._current.first.asked.auto and self.left_behind()):
                oom_score.put_first(self._descendants.pids_of(key))
        loading = sum(growth.size for growth in self.loading.values()) >> 20  # Less than a MiB is noise.
        cpu = sum(processes.cpu_seconds(pid) for key in self.loading for pid in self._descendants.pids_of(key))
        if new or loading > self._high or not self._high:
            self._high, self.grew_at, self._cpu = max(1, loading), now, cpu
        self.busy = max(0.0, cpu - self._cpu)
        return self.last_seen

    def has_loaded(self, key: SlotId) -> None:
        growth, pids = self.loading.pop(key), self._descendants.pids_of(key)
        oom_score.restore(pids)
        charged = growth.size if self.last_seen and is_of_cgroup(self.last_seen) else 0
        settled = max(charged, sizes.own(pids, self._current.prepared.forks))
        self.size = Size(settled, settled + growth.peak - growth.size)
        self.has_run_out, self._high, self.grew_at = False, 0, time.monotonic()

    def check_change(
        self, state: State, count: int, stale: AbstractSet[SlotId], templates: int, may_overlap: bool
    ) -> str | None:
        """Return why a change to `count` workers must stop each `stale` one first. Raise if even that has no room.

        `templates` is what new templates of --preload will take.
        """
        self._descendants.refresh_if_stale()
        now = {key: sizes.own(self._descendants.pids_of(key), self._current.prepared.forks) for key in state.ids(*UP)}
        memory = certain(Sysroot(), self._current.cgroups())
        if memory is None or not now:
            return None
        settled = max(self.size.settled if self.size else 0, min(now.values()))  # Requests make a new one grow too.
        size = Size(settled, peak := self.peak or settled)
        added, free = max(0, count - len(now)), memory.free - templates - fitting.margin(memory)
        if added > (more := fitting.how_many(free, size)) and count > len(state.wanted):
            cause, remedy = fitting.shortage(count, len(now) + more, size, memory, self.could_preload)
            raise CpulaunchError(f"nothing is changed, since {cause}", remedy)
        free -= added * size.settled
        may_stop_first = len(state.serving) + added > 1 and (not state.policy.replace or count < len(state.wanted))
        if not stale or (free >= peak and not (self.has_run_out and may_stop_first)):
            return None
        need = (
            "the last new worker ran out of memory"
            if free >= peak
            else f"a new one takes {mebibytes(peak + templates)}"
        )
        # Stopping a worker frees its size. The margin is given back twice, since the peak is no more exact than that.
        if free + 2 * fitting.margin(memory) + max(settled, min(now.get(key, 0) for key in stale)) < peak:
            message = f"nothing is changed, since stopping a worker would not free enough memory: {need}, and {memory}"
            raise CpulaunchError(message, "raise the limit, or scale down first")
        if may_overlap and not may_stop_first:
            why = "--replace overlap forbids stopping one first" if state.policy.replace else "no other worker serves"
            message = (
                "nothing is changed, since there is no room to overlap an old and a new worker in memory, "
                f"and {why}: {need}, and {memory}"
            )
            raise CpulaunchError(message, "raise the limit, or launch with --replace stop-first")
        return (
            "there is no room to overlap an old and a new worker in memory, "
            f"so each worker stops before its successor starts: {need}, and {memory}"
        )
