"""Decide which workers serve."""

from math import inf
from typing import NamedTuple

from cpulaunch.core.supervision import POLL, UP, Phase, Slot, SlotId, State
from cpulaunch.host import processes
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.health import Health
from cpulaunch.serving.own_ports import OwnPorts
from cpulaunch.serving.stalls import Stalls
from cpulaunch.serving.worker_processes import WorkerProcesses

# Without a port nothing shows that a worker is ready, so it has to last this long.
ASSUMED_START_UP = 0.5
_QUIET, _NOISE = 0.3, 0.015  # seconds without computing, and the CPU time that does not count as that


class _PortCount(NamedTuple):
    """How many ports a worker has through the launcher, or if none, by itself."""

    held: int = 0
    own: int = 0


class Readiness:
    """A worker serves once it passes `--health`, or else accepts connections on every port that is expected of it."""

    def __init__(
        self,
        settings: Settings,
        addresses: Addresses,
        stalls: Stalls,
        health: Health | None,
        descendants: WorkerProcesses,
    ) -> None:
        self._timeout = settings.policy.ready_timeout
        self._addresses = addresses
        self._stalls = stalls
        self._health = health
        self._descendants = descendants
        self._own = OwnPorts(addresses)
        self._job_ports: dict[SlotId, int | None] = {}
        self._counts_by_rank: dict[int, _PortCount] = {}  # of those that served when a change last began
        self._will_bind: set[SlotId] = set()
        self._computing: dict[SlotId, tuple[float, float]] = {}  # its CPU time, and when that last rose

    def admit(self, key: SlotId, job: Job) -> None:
        self._job_ports[key] = job.port

    def expect_port(self, key: SlotId) -> None:
        """The worker has imported a server."""
        self._will_bind.add(key)

    def forget(self, key: SlotId) -> None:
        self._job_ports.pop(key, None)
        self._will_bind.discard(key)
        self._computing.pop(key, None)
        self._own.forget(key)

    def note_ports(self, state: State) -> None:
        """Expect of the workers that a change starts as many ports as those that have served have now."""
        running = state.ids(Phase.RUNNING)
        own = self._addresses.own_endpoints(running)
        for key in running:
            held = self._addresses.count_held_by(key)
            count = _PortCount(held=held) if held else _PortCount(own=len(own.get(key, ())))
            if any(count) or state.slots[key].serves:
                self._counts_by_rank[state.slots[key].rank] = count

    @property
    def expects_ports(self) -> bool:
        return bool(self._health or any(self._job_ports.values()) or any(map(any, self._counts_by_rank.values())))

    def next_look(self, state: State, now: float) -> float:
        """A worker that is overdue is left to the patrol."""
        unready = [state.slots[key] for key in state.ids(*UP) - state.serving]
        return now + POLL if any(now < slot.spawned + self._timeout + ASSUMED_START_UP for slot in unready) else inf

    def serving(self, state: State, now: float) -> frozenset[SlotId]:
        up = state.ids(*UP) & self._job_ports.keys()
        if self._health:
            return frozenset(filter(self._health.is_healthy, up))
        up = frozenset(key for key in up if not self._stalls.is_reported(key))
        if not self._timeout:
            return up
        claimants = self._addresses.claimants
        if not self._addresses.listen_is_held:
            self._search_own_ports(state, up - state.serving, claimants, now)
        others_share = len({state.slots[key].rank for key in self._addresses.seated & state.slots.keys()}) > 1
        serving = set()
        for key in up:
            verdict = self._by_its_ports(key, state.slots[key], key in claimants)
            if verdict is None:
                verdict = not others_share and self._seems_loaded(key, state.slots[key], now)
            if verdict:
                serving.add(key)
        return frozenset(serving)

    def _search_own_ports(self, state: State, unready: frozenset[SlotId], claimants: set[SlotId], now: float) -> None:
        if not self.expects_ports:
            unready &= self._will_bind | claimants
        # Outside a change, only a master with workers of its own is likely to listen long before it serves.
        knock_on = {key for key in unready if state.slots[key].on_trial or len(self._descendants.pids_of(key)) > 1}
        self._own.search(unready, knock_on, now)

    def _by_its_ports(self, key: SlotId, slot: Slot, has_claim: bool) -> bool | None:
        """Return None for a worker that has no port, and of which none is expected."""
        seats, own = self._addresses.seats_of(key), self._own.accepting(key)
        if not all(seat.accepts for seat in seats):
            return False
        if self._addresses.listen_is_held:
            return bool(seats)
        if self._job_ports[key]:
            return self._job_ports[key] in {endpoint.port for endpoint in own}
        expected = _PortCount()
        if slot.phase is Phase.STARTING:
            expected = self._counts_by_rank.get(slot.rank) or min(self._counts_by_rank.values(), default=expected)
        held = self._addresses.count_held_by(key)
        if held < expected.held or max(held, len(own)) < expected.own:
            return False
        if seats or own:
            return slot.phase is Phase.RUNNING or not (has_claim and self._own.is_awaited(key))
        return False if has_claim or self._own.is_awaited(key) else None

    def _seems_loaded(self, key: SlotId, slot: Slot, now: float) -> bool:
        """Guess, for a worker that has no port so far, whether one is still to come."""
        if now < slot.spawned + ASSUMED_START_UP:
            return False
        if slot.on_trial and slot.phase is Phase.STARTING:
            # If earlier workers have served without a port, so will this one.
            return bool(self._counts_by_rank) or key not in self._will_bind
        if now >= slot.spawned + self._timeout:
            return True
        if key in self._will_bind:
            return bool(self._counts_by_rank)
        if slot.phase is Phase.RUNNING:
            return True
        seconds = sum(map(processes.cpu_seconds, self._descendants.pids_of(key)))
        if seconds > self._computing.setdefault(key, (0.0, slot.spawned))[0] + _NOISE:
            self._computing[key] = seconds, now
        return now >= self._computing[key][1] + _QUIET
