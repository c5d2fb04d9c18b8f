"""Keep each shared port steered to its least busy workers, for as long as that costs little."""

import time
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import SlotId
from cpulaunch.linux import arrivals, connections
from cpulaunch.linux.loop import Loop
from cpulaunch.serving.kernel import least_busy
from cpulaunch.serving.kernel.failsafe import Failsafe
from cpulaunch.serving.kernel.workload import Workload
from cpulaunch.serving.sockets.addresses import WorkerProcesses
from cpulaunch.serving.sockets.listener import Listener

_BURST_GAP = 0.001  # connections closer than this are one burst
_LONGEST_MEMORY = 32  # of a burst, in lone connections
# The kernel does not tell when a request ends. Looks grow rarer as the last arrival recedes.
_SHORTEST_TICK, _USUAL_TICK, _LONGEST_TICK = 0.01, 0.04, 0.25
_SURVEY_INTERVAL, _QUIET_SURVEY = 0.5, 1.0
_QUIET_AFTER = 60.0
_MOST_BLIND_SURVEYS = 5
_FAILSAFE_INTERVAL, _FAILSAFE_PATIENCE = 0.05, 0.1
# The part of a CPU that choosing may take, for each worker and at most, and the seconds' worth that can be saved up.
_PART_OF_A_CPU, _MOST_OF_A_CPU, _SAVED = 0.04, 0.5, 0.25
_REST = 2.0  # seconds of an even spread, once that is spent


class LoadSteering:
    """Wakes at each new connection, and ticks while any worker has work. An idle launch costs nothing."""

    def __init__(self, loop: Loop, console: Console, descendants: WorkerProcesses) -> None:
        self._loop = loop
        self._console = console
        self._descendants = descendants
        self._listeners: list[Listener] = []
        self._followed: object = None
        self._workloads: dict[SlotId, Workload] = {}
        self._slot_of: dict[int, SlotId] = {}  # by a seat's descriptor
        self._shares = least_busy.Shares()
        self._burst = self._last_burst = 1
        self._blind_surveys = 0
        self._arrived_at = self._surveyed_at = self._armed_at = self._paid_at = self._counted_at = -inf
        self._armed_for = self._credit = 0.0
        self._is_resting = self._has_failed = False
        self._failsafe: Failsafe | None = None
        self._arrivals = arrivals.Arrivals()
        loop.watch(self._arrivals.descriptor, self._on_arrival, wakes=False)

    def follow(self, listeners: list[Listener]) -> None:
        """Choose among the targets of these listeners from now on."""
        followed = [(listener, listener.even_spread(), listener.target_seats()) for listener in listeners]
        if followed == self._followed or self._has_failed:
            return
        self._followed = followed
        self._spread_evenly()
        self._listen(False)
        self._listeners = listeners
        seats = [pair for _, _, targets in followed for pair in targets.items()]
        self._slot_of = {seat.socket.fileno(): key for key, seat in seats}
        self._workloads = {key: Workload([seat for other, seat in seats if other == key]) for key, _ in seats}
        self._surveyed_at = -inf
        self._listen(not self._is_resting)
        if seats and self._failsafe and not self._is_resting:  # Requests may be under way.
            self._loop.call_at(time.monotonic(), self._update)

    def _listen(self, wanted: bool) -> None:
        for listener in self._listeners:
            listener.announce_arrivals(wanted)

    def _on_arrival(self) -> None:
        key = self._slot_of.get(self._arrivals.take() or -1)
        if key is not None and not self._is_resting:
            self._shares.count(key, self._workloads)
            self._update(key)

    def _update(self, arrived: SlotId | None = None) -> None:
        now, began = time.monotonic(), time.thread_time()
        try:
            if self._is_survey_due(now, arrived):
                self._survey(now)
            self._count(now, arrived)
            self._choose(now)
        except OSError as error:
            self._give_up(error.strerror or str(error))
            return
        if not self._can_afford(time.thread_time() - began, now):
            self._is_resting = True
            self._listen(False)
            self._spread_evenly()
            self._loop.call_at(now + _REST, self._end_rest)

    def _end_rest(self) -> None:
        self._is_resting = False
        self._listen(True)

    def _is_survey_due(self, now: float, arrived: SlotId | None) -> bool:
        """A worker whose descriptors have come back to their idle count needs none. An arrival waits for none."""
        since, workloads = now - self._surveyed_at, self._workloads.values()
        if since < (_SURVEY_INTERVAL if arrived is None and self._arrived_at > self._surveyed_at else _QUIET_SURVEY):
            return False
        return (
            since == inf
            or self._blind_surveys > 0
            or any(now > one.idle_at + _SURVEY_INTERVAL and one.load for one in workloads)
        )

    def _survey(self, now: float) -> None:
        self._surveyed_at = now
        if self._blind_surveys:  # The worker was ending, or a process that has only just started has its socket.
            self._descendants.refresh()
        for key, workload in self._workloads.items():
            workload.list_sockets(self._descendants.pids_of(key))
        self._blind_surveys = 0 if all(one.is_visible for one in self._workloads.values()) else self._blind_surveys + 1
        if self._blind_surveys > _MOST_BLIND_SURVEYS and any(one.is_hidden for one in self._workloads.values()):
            raise PermissionError("a worker's open files are hidden from this user")
        found = dict(connections.established({listener.endpoint.port for listener in self._listeners}))
        for workload in self._workloads.values():
            workload.survey(found)

    def _count(self, now: float, arrived: SlotId | None) -> None:
        """Expect a burst as large as the present one, or half the last, less one for each arrival since."""
        workloads = self._workloads
        is_recent = arrived is not None and now < self._counted_at + _SHORTEST_TICK and self._credit < 0
        risen = sum(workloads[key].count(now) for key in workloads if key == arrived or not is_recent)
        self._counted_at = self._counted_at if is_recent else now
        if arrived is None:
            return
        workloads[arrived].unanswered = max(1, workloads[arrived].unanswered)  # It may be halfway through `accept`.
        if now > self._arrived_at + _BURST_GAP:
            self._burst, self._last_burst = 0, max(min(self._burst // 2, _LONGEST_MEMORY), self._last_burst - 1)
        self._burst += max(1, risen)
        self._arrived_at = time.monotonic()

    def _choose(self, now: float) -> None:
        loads = {key: workload.load for key, workload in self._workloads.items()}
        since = now - self._arrived_at
        has_work = since < _QUIET_AFTER and any(loads.values())
        is_level = not has_work and (since > _LONGEST_TICK or len(self._shares.within(loads)) == len(loads))
        if is_level or not all(one.is_visible for one in self._workloads.values()):
            self._spread_evenly()
            return
        # With a worker idle, a look can only find more like it.
        tick = min(max(_SHORTEST_TICK if min(loads.values()) else _USUAL_TICK, since / 4), _LONGEST_TICK)
        is_in_burst = self._burst > 2 and since < _BURST_GAP
        burst = max(1, self._burst - 1 if is_in_burst else self._burst // 2, self._last_burst)
        for listener in self._listeners:
            targets = listener.target_seats()
            allowed = self._shares.within({key: load for key, load in loads.items() if key in targets})
            listener.prefer(least_busy.candidates(allowed, burst))
        self._loop.call_at(self._arrived_at + _BURST_GAP if is_in_burst else now + tick, self._update)
        if now + tick > self._armed_at + self._armed_for:
            self._arm(now, max(tick, _FAILSAFE_INTERVAL))

    def _arm(self, now: float, seconds: float) -> None:
        if self._failsafe is None:
            self._failsafe = Failsafe()
            self._loop.watch(self._failsafe.channel.fileno(), self._hear_failsafe)
        try:
            self._failsafe.arm(seconds + _FAILSAFE_PATIENCE, [one.even_spread() for one in self._listeners])
            self._armed_at, self._armed_for = now, seconds
        except BlockingIOError:
            self._spread_evenly()  # It lags, so nothing may depend on it.

    def _hear_failsafe(self) -> None:
        assert self._failsafe
        try:
            has_stepped_in = bool(self._failsafe.channel.recv(1))
        except ConnectionError:
            has_stepped_in = False
        for listener in self._listeners:
            listener.steer_anew()
        if not has_stepped_in:
            self._drop_failsafe(has_ended=True)
            self._give_up("its helper process has ended")

    def _spread_evenly(self) -> None:
        self._loop.cancel(self._update)
        for listener in self._listeners:
            listener.prefer(frozenset())
        if self._failsafe and self._armed_for:
            self._armed_for = 0.0
            try:
                self._failsafe.arm(0.0, [])
            except OSError:
                return  # If it steps in all the same, it says so.

    def _can_afford(self, cost: float, now: float) -> bool:
        part = min(_PART_OF_A_CPU * len(self._workloads), _MOST_OF_A_CPU)
        self._credit = min(self._credit + part * (now - self._paid_at), part * _SAVED) - cost
        self._paid_at = now
        return self._credit > -part * _SAVED

    def _give_up(self, cause: str) -> None:
        self.close()
        message = f"cannot steer by load ({cause}), so each connection goes to a random worker"
        self._console.warn(f"{message}; --balance requests avoids that", "no-load-steering")

    def _drop_failsafe(self, *, has_ended: bool = False) -> None:
        if self._failsafe:
            self._loop.forget(self._failsafe.channel.fileno())
            self._failsafe.close(has_ended=has_ended)
            self._failsafe = None

    def close(self) -> None:
        self.follow([])
        self._has_failed = True
        self._drop_failsafe()
