"""What is known of the launch's memory: the limit, each worker's size, and whether a change has room."""

from collections.abc import Set as AbstractSet

from cpulaunch.core.model import Memory, mebibytes
from cpulaunch.core.supervision import UP, SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.host import memory, sizes
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs import python_command
from cpulaunch.linux import oom_score
from cpulaunch.planning import fitting
from cpulaunch.planning.fitting import Size
from cpulaunch.supervisor.memory.growth import Growth
from cpulaunch.supervisor.processes.descendants import Descendants
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.replanning import CurrentPlan

_PRECISION = 0.98


class Room:
    """Measures workers as they load, and estimates a new worker's memory from the last one that loaded."""

    def __init__(self, current: CurrentPlan, workers: Workers, descendants: Descendants) -> None:
        self._current = current
        self._workers = workers
        self._descendants = descendants
        self._loaded: dict[SlotId, int] = {}  # with the pid, since a slot outlives its worker
        self.loading: dict[SlotId, Growth] = {}
        self.size: Size | None = None
        self.has_run_out = False  # a new worker has, so it is larger than `size`

    def memory(self) -> Memory | None:
        return memory.tightest(Sysroot(), self._current.cgroups())

    @property
    def peak(self) -> int:
        return self.size.peak if self.size else 0

    @property
    def could_preload(self) -> bool:
        settings, job = self._current.prepared.settings, self._current.prepared.jobs[0]
        is_barred = settings.program.preload or settings.plain or settings.environment.no_python_hook
        return not is_barred and python_command.read(job.command, job.environ) is not None

    def look(self, state: State, paused: AbstractSet[SlotId], now: float) -> None:
        """Measure the workers that have yet to load."""
        pids = {key: pid for key in state.ids(*UP) if (pid := self._workers.pid_of(key))}
        self._loaded = {key: pid for key, pid in self._loaded.items() if pids.get(key) == pid}
        self.loading = {key: growth for key, growth in self.loading.items() if pids.get(key) == growth.pid}
        for key in pids.keys() - self._loaded.keys() - self.loading.keys():
            self.loading[key] = Growth(pids[key], self._current.prepared.forks, now)
        if self.loading:
            self._descendants.refresh_if_stale()
        for key, growth in self.loading.items():
            growth.look(self._descendants.pids_of(key), now, is_paused=key in paused)
            if state.slots[key].on_trial:
                oom_score.put_first(self._descendants.pids_of(key))

    def has_loaded(self, key: SlotId) -> None:
        growth = self.loading.pop(key)
        self._descendants.refresh()
        growth.look(self._descendants.pids_of(key), 0.0, is_paused=True, exactly=True)
        oom_score.restore(self._descendants.pids_of(key))
        self._loaded[key], self.size, self.has_run_out = growth.pid, growth.size, False

    def sizes(self, state: State) -> dict[SlotId, int]:
        self._descendants.refresh_if_stale()
        return {key: sizes.own(self._descendants.pids_of(key), self._current.prepared.forks) for key in state.ids(*UP)}

    def check_change(
        self, state: State, count: int, stale: AbstractSet[SlotId], templates: int, may_overlap: bool
    ) -> str | None:
        """Return why a change to `count` workers must stop each `stale` one first. Raise if even that has no room.

        `templates` is what new templates of --preload will take.
        """
        memory, now = self.memory(), self.sizes(state)
        if memory is None or not now:
            return None
        settled = max(self.size.settled if self.size else 0, min(now.values()))  # Requests make a new one grow too.
        peak = self.peak or settled
        size = Size(settled, peak)
        added, free = max(0, count - len(now)), memory.free - templates - fitting.margin(memory)
        if added > (more := fitting.how_many(free, size)) and count > len(state.wanted):
            cause, remedy = fitting.shortage(count, len(now) + more, size, memory, self.could_preload)
            raise CpulaunchError(f"nothing is changed, since {cause}", remedy)
        free -= added * size.settled
        may_stop_first = len(state.serving) + added > 1 and (not state.policy.replace or count < len(state.wanted))
        if not stale or (free >= peak and not (self.has_run_out and may_stop_first)):
            return None
        need = "the last new worker ran out" if free >= peak else f"a new one takes {mebibytes(peak + templates)}"
        if free + fitting.margin(memory) + min(now.get(key, 0) for key in stale) < peak * _PRECISION:
            message = f"nothing is changed, since stopping a worker would not make room: {need}, and {memory}"
            raise CpulaunchError(message, "raise the limit, or scale down first")
        if may_overlap and not may_stop_first:
            why = "--replace overlap forbids stopping one first" if state.policy.replace else "no other worker serves"
            message = f"nothing is changed, since there is no room to overlap and {why}: {need}, and {memory}"
            raise CpulaunchError(message, "raise the limit, or launch with --replace stop-first")
        return f"there is no room to overlap, so each worker stops before its successor starts: {need}, and {memory}"
