"""Watch memory while workers load, and pause, postpone or end them before the kernel would kill one."""

import time
from collections.abc import Iterator, Sequence
from math import inf
from signal import SIGTERM

from cpulaunch.console import Console
from cpulaunch.core.model import Memory, counted, mebibytes
from cpulaunch.core.supervision import UP, Phase, SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.planning import auto_count, fitting
from cpulaunch.serving.service import Service
from cpulaunch.supervisor.memory import admission
from cpulaunch.supervisor.memory.admission import Loader
from cpulaunch.supervisor.memory.room import Room
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.rules.events import Event, Exit, Paused, Report, StartOver, StopRequested

_FASTEST_GROWTH = 8 << 30  # bytes a second, of one worker on huge pages
_SHORTEST_INTERVAL, _USUAL_INTERVAL = 0.002, 0.1
_REST = 20  # times as long as a look takes, if there is room to wait so long
_LONGEST_UNKNOWN_LOAD = 60.0


class Loading:
    """Pauses the workers that admission.py holds back, and deals with a count that does not fit."""

    def __init__(self, current: CurrentPlan, workers: Workers, service: Service, room: Room, console: Console) -> None:
        self._current = current
        self._workers = workers
        self._service = service
        self._room = room
        self._console = console
        policy = current.prepared.settings.policy
        self._lets_workers_fail = policy.keep_going and policy.restart == "no"
        self._start = policy.start or ("together" if self._lets_workers_fail else None)
        self._is_count_open = current.prepared.asked.auto
        self._postponed: set[SlotId] = set()
        self._ever_postponed: set[SlotId] = set()
        self._paused: set[SlotId] = set()
        self._admitted: set[SlotId] = set()
        self._is_short = False
        self._looked_at = self._due = time.monotonic()
        self.fits: int | None = None  # once the launch has failed for memory

    def next_look(self, state: State) -> float:
        restarts = (state.slots[key].deadline for key in state.ids(Phase.WAITING))
        return min([self._due, *(moment for moment in restarts if moment > self._looked_at)])

    def held(self, state: State) -> frozenset[int]:
        """Return the ranks that must not start yet."""
        return frozenset(state.slots[key].rank for key in state.ids(Phase.WAITING) - self._admitted)

    def is_rearranging(self, state: State) -> bool:
        """Whether the first start is under way in turns. A change waits for the end of that."""
        behind = state.ids(Phase.WAITING) - self._admitted | (self._room.loading.keys() if self._is_short else set())
        return any(slot.starts_again or (key in behind and not slot.late) for key, slot in state.slots.items())

    def look(self, state: State) -> Iterator[Event | Report]:
        now = time.monotonic()
        waiting = {key for key in state.ids(Phase.WAITING) if now >= state.slots[key].deadline}
        if state.stopping:
            self._due = inf
        elif now >= self._due or waiting - self._admitted or state.serving & self._room.loading.keys():
            yield from self._look(state, waiting, now)

    def _look(self, state: State, waiting: set[SlotId], now: float) -> Iterator[Event | Report]:
        room, passed, self._looked_at = self._room, now - self._looked_at, now
        began = time.thread_time()
        if self._paused:
            yield Paused(passed, frozenset(self._paused))
        room.look(state, self._paused, now)
        for key in [key for key in room.loading if self._has_loaded(key, state)]:
            room.has_loaded(key)
        loaders = {key: growth.loader for key, growth in room.loading.items()}
        self._postponed -= loaders.keys()
        loaders |= {key: Loader(is_postponed=key in self._postponed) for key in waiting}
        memory = room.memory()
        if memory is None or any(slot.starts_again for slot in state.slots.values()):
            self._admitted, self._due = waiting if memory is None else set(), inf
            return
        if events := list(self._misfit(state, loaders, memory)):
            self._admitted, self._due = set(), now
            yield from events
            return
        self._admit(loaders, memory)
        if not self._may_run_again(state):
            self._admitted -= self._postponed
        self._due = time.monotonic() + self._interval(memory, time.thread_time() - began) if loaders else inf

    def _interval(self, memory: Memory, cost: float) -> float:
        """Return how long to wait for the next look: less time than the workers need to fill the limit."""
        at_once = min(len(self._admitted), len(self._current.prepared.machine.allowed))
        safe = memory.free / _FASTEST_GROWTH / max(1, at_once)
        return max(_SHORTEST_INTERVAL, min(safe, max(_USUAL_INTERVAL, _REST * cost)))

    def _has_loaded(self, key: SlotId, state: State) -> bool:
        growth = self._room.loading[key]
        if self._service.shows_who_serves and self._current.prepared.settings.waits_for_loading:
            return state.slots[key].serves or growth.has_run >= state.policy.time_to_serve
        longest = max(_LONGEST_UNKNOWN_LOAD, state.policy.ready_after or 0)
        is_seen_to_serve = state.slots[key].serves and self._current.prepared.settings.waits_for_loading
        return is_seen_to_serve or growth.loader.still_for >= admission.PATIENCE or growth.has_run >= longest

    def _admit(self, loaders: dict[SlotId, Loader], memory: Memory) -> None:
        started = self._room.loading.keys()
        if self._start is None:
            self._admitted = admission.admitted(loaders, memory.free, self._room.peak)
        else:
            self._admitted = set(loaders) if self._start == "together" else set(started or sorted(loaders)[:1])
        self._paused = started - self._admitted
        self._workers.pause_only(self._paused)
        holds_back = bool(loaders.keys() - self._admitted)
        if holds_back or self._is_count_open:
            self._service.probe_held_ports()
        if holds_back and self._start is None and not self._is_short:
            self._is_short = True
            self._console.say(f"memory is short, so the workers take turns to load: {memory}", "taking-turns")

    def _misfit(self, state: State, loaders: dict[SlotId, Loader], memory: Memory) -> Iterator[Event | Report]:
        room = self._room
        growing = {key: one.loader for key, one in room.loading.items() if one.has_grown and key not in self._paused}
        is_first_start = not state.change and any(not state.slots[key].late for key in loaders)
        if self._is_count_open and (state.change or room.size):
            yield from self._settle_count(state, memory)
        elif is_first_start and self._start == "together":
            return
        elif admission.is_running_out(list(growing.values()), memory.free, fitting.margin(memory), room.peak):
            yield from self._ran_out(state, memory) if is_first_start else self._end_latecomers(growing, memory)
        elif self._postponed and not (room.loading or self._may_run_again(state)):
            more = fitting.how_many(memory.free, room.size) if room.size else len(loaders)
            size = room.size or "one has ended before its size was known"
            yield from self._too_many(state, len(state.wanted) - len(loaders) + more, size, memory)

    def _size_to_fit(self) -> fitting.Size:
        """Return the size to plan for. Under --preload only the first worker has the peak of packing the weights."""
        size = self._room.size
        assert size
        return size._replace(peak=size.settled) if self._current.prepared.forks else size

    def _settle_count(self, state: State, memory: Memory) -> Iterator[Event]:
        if not state.change:
            fits = fitting.with_headroom(
                memory.free + sum(self._room.sizes(state).values()), memory, self._size_to_fit()
            )
            if fits < len(state.wanted):
                yield from self._recount(state, fits, self._room.size, memory)
        self.say_count()

    def say_count(self) -> None:
        """Announce the count of `auto` once, when memory can no longer lower it."""
        if self._is_count_open:
            self._is_count_open, prepared = False, self._current.first
            self._console.say(auto_count.bound(prepared.machine, prepared.request, len(prepared.jobs)), "counted")

    def _recount(self, state: State, count: int, size: object, memory: Memory) -> Iterator[Event]:
        """Start all workers again as `count`, since each has been told the earlier count and threads."""
        self._workers.pause_only(self._room.loading.keys())  # Planning takes a moment.
        self._is_count_open = False
        bound = f"bounded by memory: {size}, and {fitting.limit_of(memory)}"
        self._console.say(f"--ninstances auto: {counted(count, 'worker')}, {bound}", "counted")
        self._current.adopt(self._current.widened(count), {})
        for job in self._current.jobs.values():
            self._console.say(self._current.prepared.summary(job), "started", job.rank)
        yield StartOver(
            frozenset(state.slots), frozenset(self._current.jobs), frozenset(self._room.loading) - state.serving
        )
        self._paused = set()

    def _ran_out(self, state: State, memory: Memory, killed: Sequence[SlotId] = ()) -> Iterator[Event | Report]:
        """Make room for the worker that has loaded the most, or conclude that the count does not fit."""
        room = self._room
        furthest = max(room.loading, key=lambda key: room.loading[key].loader.peak)
        others = frozenset(room.loading.keys() - {furthest})
        if others - self._ever_postponed and self._start is None:
            self._console.say(f"ending {counted(len(others), 'worker')} for now, to make room: {memory}", "postponed")
            self._postponed |= others
            self._ever_postponed |= others
            self._paused -= others
            yield StartOver(others.union(killed), state.wanted, others)
            return
        loaded = len(state.ids(*UP) - room.loading.keys())
        reached = max(room.peak, room.loading[furthest].loader.peak)
        size = room.size if loaded and room.size else f"a worker takes over {mebibytes(reached)} while it loads"
        if others and self._start is None:  # The furthest has stayed at its peak, as when it waits for these.
            loaded += 1
        yield from self._too_many(state, len(state.wanted) if others and self._start else loaded, size, memory)

    def _may_run_again(self, state: State) -> bool:
        """Return whether a second start is harmless, as for a server. A batch job might do some work twice."""
        return self._service.shows_who_serves or self._current.prepared.asked.auto or state.policy.restart != "no"

    def _too_many(self, state: State, fits: int, size: object, memory: Memory) -> Iterator[Event | Report]:
        self._workers.pause_only(self._room.loading.keys())
        count = len(state.wanted)
        if fits and self._current.prepared.asked.auto:
            yield from self._recount(state, fits, size, memory)
            return
        self.fits, self._is_count_open = min(fits, count - 1), False
        cause, remedy = fitting.shortage(count, fits, size, memory, self._room.could_preload)
        yield Report(f"{cause}; {remedy}", "does-not-fit", error=True)
        yield StopRequested(SIGTERM, status=CpulaunchError.exit_code, killed=frozenset(self._room.loading))

    def _end_latecomers(self, growing: dict[SlotId, Loader], memory: Memory) -> Iterator[Event]:
        """Kill the new workers of a restart or a change, before the kernel kills one that serves."""
        for key, loader in growing.items():
            self._room.has_run_out = True
            cause = f"was ended as it ran out of memory at {mebibytes(loader.size)}: {fitting.limit_of(memory)}"
            yield from self._workers.kill_for(key, cause, is_for_memory=True)

    def exited(self, state: State, exits: Sequence[Exit]) -> Iterator[Event | Report]:
        """Answer a kill by the kernel in the first start, which a restart would only repeat."""
        killed = [one.slot for one in exits if one.is_for_memory]
        is_first_start = any(not state.slots[key].late for key in self._room.loading.keys() & state.ids(*UP))
        memory = self._room.memory() if killed else None
        if memory and is_first_start and not (state.stopping or state.change or self._lets_workers_fail):
            yield from self._ran_out(state, memory, killed)
        elif any(state.slots[one.slot].phase in UP for one in exits):
            self.say_count()
        self._admitted -= {one.slot for one in exits}
        self._paused -= {one.slot for one in exits}
        self._due = 0.0
