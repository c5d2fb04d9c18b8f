"""Watch memory while workers load: have them take turns near the limit, and settle the count of `auto`."""

import time
from collections.abc import Iterator, Sequence
from math import inf
from signal import SIGTERM

from cpulaunch.console import Console
from cpulaunch.core.model import Memory, counted, mebibytes
from cpulaunch.core.supervision import UP, Phase, SlotId, State
from cpulaunch.errors import CpulaunchError
from cpulaunch.host.memory import tightest
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.planning import auto_count, fitting
from cpulaunch.serving.readiness.judge import SLOW_START
from cpulaunch.serving.service import Service
from cpulaunch.supervisor.memory import admission
from cpulaunch.supervisor.memory.room import Room
from cpulaunch.supervisor.processes.workers import Workers
from cpulaunch.supervisor.replanning import CurrentPlan
from cpulaunch.supervisor.rules.events import Event, Exit, Paused, Report, StartOver, StopRequested

_FASTEST_GROWTH = 8 << 30  # bytes a second, of one worker on huge pages
_SHORTEST_INTERVAL, _USUAL_INTERVAL = 0.002, 0.1
_REST = 100  # times as long as a look takes, if there is room to wait so long
_PATIENCE = 2.0  # seconds without growth that end a pause, and as many again for each second of CPU time in them


class Loading:
    """Pauses the workers that admission.py holds back, and deals with a count that does not fit."""

    def __init__(self, current: CurrentPlan, workers: Workers, service: Service, room: Room, console: Console) -> None:
        self._current, self._workers, self._service = current, workers, service
        self._room, self._console = room, console
        settings, policy = current.prepared.settings, current.prepared.settings.policy
        self._lets_workers_fail = policy.keep_going and policy.restart == "no"
        self._start = policy.start or ("together" if self._lets_workers_fail else None)
        self._serves_at_once = not (settings.waits_for_loading or policy.ready_after)
        self._can_tell = False  # when a worker has loaded
        self._is_count_open = current.prepared.asked.auto
        self._bound = ""  # what to announce, if memory has lowered that count
        self._paused, self._admitted = set[SlotId](), set[SlotId]()
        self._is_short = self._has_given_way = False
        self._looked_at = self._due = self._files_grew_at = time.monotonic()
        self._files = 0
        self.fits: int | None = None  # once a worker of the first start has lacked memory
        if self._start == "in-turn" and len(current.jobs) > 1 and not service.shows_who_serves:
            wait = "each worker starts once the one before it accepts a connection or ends"
            console.say(f"{wait}; for workers with no port, add --notify or --ready-after SECONDS", "taking-turns")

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
        now, room = time.monotonic(), self._room
        waiting = {key for key in state.ids(Phase.WAITING) if now >= state.slots[key].deadline}
        # A worker that serves as it starts shows nothing of its size, which `auto` needs.
        loaded = state.serving if not (self._serves_at_once and self._is_count_open) else frozenset()
        has_news = waiting - self._admitted or (loaded & room.loading.keys() if room.loading else waiting)
        if state.stopping or any(slot.starts_again for slot in state.slots.values()):
            self._admitted, self._due = set(), inf
        elif now >= self._due or has_news:
            if self._paused:
                yield Paused(now - self._looked_at, frozenset(self._paused))
            self._looked_at = now
            yield from self._look(state, waiting, loaded)

    def _look(self, state: State, waiting: set[SlotId], loaded: frozenset[SlotId]) -> Iterator[Event | Report]:
        room, began = self._room, time.thread_time()
        memory = room.look(state, self._paused, self._looked_at)
        for key in loaded & room.loading.keys():
            room.has_loaded(key)
            self._has_given_way = False
        self._can_tell |= self._service.shows_who_serves and not self._serves_at_once
        sizes = dict.fromkeys(waiting, 0) | {key: max(0, growth.size) for key, growth in room.loading.items()}
        is_still = self._looked_at >= room.grew_at + min(_PATIENCE * (1 + room.busy), SLOW_START)
        if self._paused and not self._can_tell:  # A batch job is paused only while its files grow.
            if (files := room.left_behind()) != self._files:
                self._files, self._files_grew_at = files, self._looked_at
            is_still = self._looked_at >= self._files_grew_at + _PATIENCE
        if memory and (events := list(self._misfit(state, sizes, memory, is_still))):
            self._admitted, self._due = set(), 0.0
            yield from events
            return
        self._has_given_way |= is_still and bool(room.loading) and bool(sizes.keys() - self._admitted)
        self._admit(state, sizes, memory)
        may_act = self._can_tell or self._is_count_open or state.change
        interval = max(_USUAL_INTERVAL, _REST * (time.thread_time() - began))
        if memory and may_act and not is_still:  # Look again before the workers could fill the limit.
            at_once = min(len(self._admitted), len(self._current.prepared.machine.allowed))
            interval = max(_SHORTEST_INTERVAL, min(interval, memory.free / _FASTEST_GROWTH / max(1, at_once)))
        self._due = time.monotonic() + interval if sizes and (may_act or not is_still) else inf

    def _admit(self, state: State, sizes: dict[SlotId, int], memory: Memory | None) -> None:
        self._admitted = set(sizes)
        if self._start == "in-turn":
            self._admitted = set(self._room.loading or sorted(sizes)[:1])
            if len(sizes) > 1 and not (self._can_tell or self._room.loading):
                self._service.is_settled(state)  # From now on, any port that a worker opens is probed.
        elif memory and not (self._start or self._has_given_way):
            files = self._room.left_behind() if self._is_count_open else 0  # A restart lacks that room.
            chosen = admission.admitted(sizes, memory.free - files * len(sizes), self._room.peak)
            if self._paused and not self._room.size:  # The one that went on alone keeps its turn, even if it shrinks.
                chosen = self._room.loading.keys() - self._paused or chosen
            if self._is_count_open:
                self._service.probe_held_ports()
            if chosen != self._admitted and (self._can_tell or 2 * files > self._room.taken > 0):
                if not self._is_short:
                    self._console.say(f"the workers take turns to load: {fitting.limit_of(memory)}", "taking-turns")
                self._admitted, self._is_short = chosen, True
        self._paused = self._room.loading.keys() - self._admitted
        self._workers.pause_only(self._paused)

    def _is_first_start(self, state: State) -> bool:
        """Return whether a worker of the first start has yet to load, and is still within `--ready-timeout`."""
        slots = (state.slots[key] for key in self._room.loading.keys() & state.ids(*UP))
        began = max((slot.spawned for slot in slots if not slot.late), default=-inf)
        return not state.change and time.monotonic() < began + state.policy.time_to_serve

    def _misfit(
        self, state: State, sizes: dict[SlotId, int], memory: Memory, is_still: bool
    ) -> Iterator[Event | Report]:
        """Act on a count of `auto` that is now known, or on workers that are growing into the limit."""
        room, is_first_start, margin = self._room, self._is_first_start(state), fitting.margin(memory)
        if self._is_count_open and (room.size or (room.loading and not is_first_start)):
            yield from self._settle_count(state, memory)
            return
        if self._paused and not (room.size or self._is_count_open):
            margin //= 2  # One worker grows alone, and it may be about to stop.
        has_files = self._current.first.asked.auto and room.left_behind()  # No kill by the kernel would free those.
        is_lacking = admission.shortfall(sizes, memory.free, room.peak) > 0
        is_near = memory.free < (2 * margin if has_files else margin) and room.grew_at >= self._looked_at
        if not (is_near or (has_files and is_lacking and is_still and self._paused)):  # Those would fill the rest.
            return
        is_hopeless = is_lacking and self._can_tell and self._start != "together"
        if is_first_start and (is_hopeless or has_files or (self._is_count_open and len(state.wanted) > 1)):
            yield from self._ran_out(state, memory)
            return
        for key in room.loading.keys() - self._paused:  # End a latecomer before the kernel kills one that serves.
            if state.serving and state.slots[key].late and (is_lacking or sizes[key] > room.peak + memory.free):
                room.has_run_out = True
                cause = f"was ended as it ran out of memory at {mebibytes(sizes[key])}: {fitting.limit_of(memory)}"
                yield from self._workers.kill_for(key, cause, is_for_memory=True)

    def _settle_count(self, state: State, memory: Memory) -> Iterator[Event | Report]:
        """Fix the count of `auto`, now that a worker has shown its size or the first start is over."""
        room, count = self._room, len(state.wanted)
        if room.size and not state.change:
            # Under --preload only the first worker has the peak of packing the weights.
            size = room.size._replace(peak=room.size.settled) if self._current.prepared.forks else room.size
            memory = tightest(Sysroot(), self._current.cgroups()) or memory
            whole, left = memory.free + room.taken, room.left_behind()
            each = size if self._can_tell else size._replace(settled=size.peak)  # With no turns, all peak at once.
            fits = min(fitting.with_headroom(whole - left, memory, each), len(self._current.first.jobs))
            if not fitting.may_start_again(whole, left, size.peak, memory):
                yield from self._ran_out(state, memory) if fitting.how_many(whole, size) < count else ()
            elif fits > count or fitting.with_headroom(whole, memory, size) < count:
                yield from self._recount(state, fits, f"{room.size}, and {fitting.limit_of(memory)}")
        self._close_count()

    def _close_count(self) -> None:
        if self._is_count_open:
            first, self._is_count_open = self._current.first, False
            self._console.say(self._bound or auto_count.bound(first.machine, first.request, len(first.jobs)), "counted")

    def _recount(self, state: State, count: int, figures: str) -> Iterator[Event]:
        """Start all workers again as `count`, since each has been told the earlier count and threads."""
        bound = f"--ninstances auto: {counted(count, 'worker')}, bounded by memory: {figures}"
        self._bound = bound if count < len(self._current.first.jobs) else ""
        self._workers.pause_only(self._room.loading.keys())  # Planning takes a moment.
        self._console.say(f"starting again with {counted(count, 'worker')}: {figures}", "starting-again")
        self._current.adopt(self._current.widened(count), {})
        for job in self._current.jobs.values():
            self._console.say(self._current.prepared.summary(job), "started", job.rank)
        yield StartOver(frozenset(self._current.jobs), frozenset(self._room.loading) - state.serving)
        self._paused, self._has_given_way = set(), False

    def _ran_out(self, state: State, memory: Memory) -> Iterator[Event | Report]:
        """Answer a first start that has reached the limit: lower the count of `auto`, or else end the launch."""
        room, count = self._room, len(state.wanted)
        self._workers.pause_only(room.loading.keys())
        whole, reached = max(1, memory.free + room.taken), max([0, *(one.peak for one in room.loading.values())])
        size = room.size or f"a worker takes over {mebibytes(reached)} while it loads"
        left = room.left_behind() if (may_halve := self._current.prepared.asked.auto and count > 1) else 0
        if may_halve and fitting.may_start_again(whole, left, max(reached, room.peak), memory):
            half = max(1, count * (whole - left) // whole // 2)
            yield from self._recount(state, half, f"{size}, and {fitting.limit_of(memory)}")
            return
        # With no size known, several that load together may yet fit in turn. One that loads alone does not fit.
        most = count if len(room.loading) > 1 else len(state.ids(*UP)) - 1
        fits = min(most, fitting.how_many(whole, room.size)) if room.size else most
        self.fits, self._is_count_open = min(fits, count - 1), False
        cause, remedy = fitting.shortage(count, fits, size, memory, room.could_preload, left)
        yield Report(f"{cause}; {remedy}", "does-not-fit", error=True)
        yield StopRequested(SIGTERM, status=CpulaunchError.exit_code, killed=frozenset(room.loading))

    def exited(self, state: State, exits: Sequence[Exit]) -> Iterator[Event | Report]:
        """Answer a kill by the kernel in the first start, which a restart would only repeat."""
        count, memory = len(state.wanted), self._room.last_seen
        is_out = any(one.is_for_memory for one in exits) and self._is_first_start(state) and not self._lets_workers_fail
        if memory and is_out and (self._can_tell or (self._is_count_open and count > 1)):
            yield from self._ran_out(state, memory)
        elif memory and is_out and count > 1 and self.fits is None:
            self.fits, remedy = (
                count - 1,
                "ask for fewer workers; if they use less memory once loaded, add --start in-turn",
            )
            yield Report(
                f"{count} workers ran out of memory: {fitting.limit_of(memory)}; {remedy}", "does-not-fit", error=True
            )
        elif any(state.slots[one.slot].phase in UP for one in exits):
            self._close_count()
        self._admitted -= {one.slot for one in exits}
        self._paused -= {one.slot for one in exits}
        self._due = 0.0
