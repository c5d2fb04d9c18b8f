"""Decide which workers serve."""

from math import inf

from cpulaunch.core.supervision import POLL, UP, Phase, Slot, SlotId, State
from cpulaunch.jobs.job import Job
from cpulaunch.jobs.settings import Settings
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.health import Health
from cpulaunch.serving.stalls import Stalls

# Without a port nothing shows that a worker is ready, so it has to last this long.
ASSUMED_START_UP = 0.5
_SEARCH_INTERVAL = 0.1


class Readiness:
    """A worker serves once it accepts connections on every port that is expected of it, and passes `--health`."""

    def __init__(self, settings: Settings, addresses: Addresses, stalls: Stalls, health: Health | None) -> None:
        self._timeout = settings.policy.ready_timeout
        self._addresses = addresses
        self._stalls = stalls
        self._health = health
        self._job_ports: dict[SlotId, int | None] = {}
        self._ports_by_rank: dict[int, int] = {}  # how many each had when the last change began
        self._own_ports: dict[SlotId, set[int]] = {}
        self._next_search = 0.0

    def admit(self, key: SlotId, job: Job) -> None:
        self._job_ports[key] = job.port

    def forget(self, key: SlotId) -> None:
        self._job_ports.pop(key, None)
        self._own_ports.pop(key, None)

    def note_ports(self, state: State) -> None:
        """Expect of the workers that a change starts as many ports as those that serve have now."""
        own = self._addresses.own_endpoints(state.serving)
        for key in state.serving:
            count = self._addresses.count_held_by(key) or int(key in own)
            self._ports_by_rank[state.slots[key].rank] = count

    @property
    def expects_ports(self) -> bool:
        return bool(self._health or any(self._job_ports.values()) or any(self._ports_by_rank.values()))

    def _expected_ports(self, slot: Slot) -> int:
        return self._ports_by_rank.get(slot.rank, min(self._ports_by_rank.values(), default=0))

    def next_look(self, state: State, now: float) -> float:
        """A worker that is overdue is left to the patrol."""
        starting = [state.slots[key] for key in state.ids(Phase.STARTING)]
        return now + POLL if any(now < slot.spawned + self._timeout + ASSUMED_START_UP for slot in starting) else inf

    def serving(self, state: State, now: float) -> frozenset[SlotId]:
        self._search(state, now)
        holders = self._addresses.holders
        ranks_sharing = {state.slots[key].rank for key in self._addresses.seated if key in state.slots}

        def serves(key: SlotId) -> bool:
            slot = state.slots[key]
            if key not in self._job_ports or self._stalls.is_reported(key):
                return False
            if self._health:
                return self._health.is_healthy(key)
            if not self._timeout:
                return True
            if not all(seat.accepts for seat in self._addresses.seats_of(key)):
                return False
            if slot.phase is Phase.STARTING and (self._job_ports[key] or self._expected_ports(slot)):
                return self._has_its_ports(key, slot)
            if key in holders:
                return True
            # Where others have a port, this one is taken to be loading: for a while, or for good if they share it.
            if len(ranks_sharing) > 1 or (holders and not slot.late and now < slot.spawned + self._timeout):
                return False
            return now >= slot.spawned + ASSUMED_START_UP

        return frozenset(filter(serves, state.ids(*UP)))

    def _search(self, state: State, now: float) -> None:
        """Find the ports that starting workers have opened without the launcher."""
        if now < self._next_search or not self.expects_ports or self._addresses.listen_is_held:
            return
        self._next_search = now + _SEARCH_INTERVAL
        if starting := state.ids(Phase.STARTING):
            found = self._addresses.own_endpoints(starting)
            self._own_ports = {key: {endpoint.port for endpoint in endpoints} for key, endpoints in found.items()}

    def _has_its_ports(self, key: SlotId, slot: Slot) -> bool:
        seats, own_ports = self._addresses.seats_of(key), self._own_ports.get(key, set())
        if self._addresses.listen_is_held:
            return bool(seats)
        if self._job_ports[key]:
            return self._job_ports[key] in own_ports
        held = self._addresses.count_held_by(key)
        return bool(seats or own_ports) and max(held, 1) >= self._expected_ports(slot)
