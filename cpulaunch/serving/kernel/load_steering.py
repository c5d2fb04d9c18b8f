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
from cpulaunch.serving.sockets.steered_port import SteeredPort
from cpulaunch.serving.sockets.worker_socket import WorkerSocket

_MOST_BLIND_SURVEYS = 5
_FAILSAFE_INTERVAL, _FAILSAFE_PATIENCE = 0.05, 0.1
_REST = 2.0  # seconds of an even spread, once choosing has taken too much CPU time


class LoadSteering:
    """Measures the workers at each new connection and while any has work, and carries out least_busy.py's decision."""

    def __init__(self, loop: Loop, console: Console, descendants: WorkerProcesses) -> None:
        self._loop = loop
        self._console = console
        self._descendants = descendants
        self._ports: list[SteeredPort] = []
        self._targets: list[dict[SlotId, WorkerSocket]] = []  # of each port
        self._followed: object = None
        self._workloads: dict[SlotId, Workload] = {}
        self._slot_of: dict[int, SlotId] = {}  # by a socket's descriptor
        self._arrived, self._budget = least_busy.Arrivals(), least_busy.Budget()
        self._blind_surveys = 0
        self._surveyed_at = self._armed_at = self._counted_at = -inf
        self._armed_for = 0.0
        self._is_resting = self._has_failed = False
        self._failsafe: Failsafe | None = None
        self._arrivals = arrivals.Arrivals()
        loop.watch(self._arrivals.descriptor, self._on_arrival, wakes=False)

    def follow(self, ports: list[SteeredPort]) -> None:
        """Choose among the targets of these ports from now on."""
        followed = [(port, port.even_spread(), port.target_sockets()) for port in ports]
        if followed == self._followed or self._has_failed:
            return
        self._followed = followed
        self._spread_evenly()
        self._listen(False)
        self._ports, self._targets = ports, [targets for _, _, targets in followed]
        sockets = [pair for targets in self._targets for pair in targets.items()]
        self._slot_of = {one.socket.fileno(): key for key, one in sockets}
        self._workloads = {key: Workload([one for other, one in sockets if other == key]) for key, _ in sockets}
        self._surveyed_at = -inf
        self._listen(not self._is_resting)
        if sockets and self._failsafe and not self._is_resting:  # Requests may be under way.
            self._loop.call_at(time.monotonic(), self._update)

    def _listen(self, wanted: bool) -> None:
        for port in self._ports:
            for one in port.sockets.values():
                one.announce(wanted)

    def _on_arrival(self) -> None:
        key = self._slot_of.get(self._arrivals.take() or -1)
        if key is not None and not self._is_resting:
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
        self._budget = least_busy.after_paying(self._budget, time.thread_time() - began, len(self._workloads), now)
        if self._budget.is_spent:
            self._is_resting = True
            self._listen(False)
            self._spread_evenly()
            self._loop.call_at(now + _REST, self._end_rest)

    def _end_rest(self) -> None:
        self._is_resting = False
        self._listen(True)

    def _is_survey_due(self, now: float, arrived: SlotId | None) -> bool:
        busy_since = min((one.idle_at for one in self._workloads.values() if one.load), default=inf)
        if self._surveyed_at == -inf or self._blind_surveys:
            busy_since = -inf  # Nothing is known of some worker.
        return least_busy.is_survey_due(self._surveyed_at, self._arrived.last_at, busy_since, now, arrived is not None)

    def _survey(self, now: float) -> None:
        self._surveyed_at = now
        if self._blind_surveys:  # The worker was ending, or a process that has only just started has its socket.
            self._descendants.refresh()
        for key, workload in self._workloads.items():
            workload.list_sockets(self._descendants.pids_of(key))
        self._blind_surveys = 0 if all(one.is_visible for one in self._workloads.values()) else self._blind_surveys + 1
        if self._blind_surveys > _MOST_BLIND_SURVEYS and any(one.is_hidden for one in self._workloads.values()):
            raise PermissionError("a worker's open files are hidden from this user")
        found = dict(connections.established({port.endpoint.port for port in self._ports}))
        for workload in self._workloads.values():
            workload.survey(found)

    def _count(self, now: float, arrived: SlotId | None) -> None:
        """Count each worker's load. While CPU time is short, an arrival has only its own worker counted."""
        workloads = self._workloads
        is_recent = (
            arrived is not None and now < self._counted_at + least_busy.SHORTEST_TICK and self._budget.credit < 0
        )
        changes = {key: workloads[key].count(now) for key in workloads if key == arrived or not is_recent}
        risen, finished = sum(max(0, one) for one in changes.values()), -sum(min(0, one) for one in changes.values())
        longest_queue = max(one.queued for one in workloads.values())
        for key in [key for key, change in changes.items() if change >= 0 and workloads[key].unanswered > change]:
            workloads[key].overtaken += finished / (len(workloads) - 1)
            workloads[key].longest_queue = longest_queue
        self._counted_at = self._counted_at if is_recent else now
        if arrived is None:
            return
        workloads[arrived].unanswered = max(1, workloads[arrived].unanswered)  # It may be halfway through `accept`.
        self._arrived = least_busy.after_arrival(self._arrived, max(1, risen), now, time.monotonic())

    def _choose(self, now: float) -> None:
        loads = [{key: self._workloads[key].load for key in targets} for targets in self._targets]
        decision = least_busy.decide(loads, self._arrived, now)
        if not decision or not all(one.is_visible for one in self._workloads.values()):
            self._spread_evenly()
            return
        for port, preferred in zip(self._ports, decision.preferred, strict=True):
            port.prefer(preferred)
        self._loop.call_at(decision.next_look, self._update)
        if now + decision.tick > self._armed_at + self._armed_for:
            self._arm(now, max(decision.tick, _FAILSAFE_INTERVAL))

    def _arm(self, now: float, seconds: float) -> None:
        if self._failsafe is None:
            self._failsafe = Failsafe()
            self._loop.watch(self._failsafe.channel.fileno(), self._hear_failsafe)
        try:
            self._failsafe.arm(seconds + _FAILSAFE_PATIENCE, [one.even_spread() for one in self._ports])
            self._armed_at, self._armed_for = now, seconds
        except BlockingIOError:
            self._spread_evenly()  # It lags, so nothing may depend on it.

    def _hear_failsafe(self) -> None:
        assert self._failsafe
        try:
            has_stepped_in = bool(self._failsafe.channel.recv(1))
        except ConnectionError:
            has_stepped_in = False
        for port in self._ports:
            port.steer_anew()
        if not has_stepped_in:
            self._drop_failsafe(has_ended=True)
            self._give_up("its helper process has ended")

    def _spread_evenly(self) -> None:
        self._loop.cancel(self._update)
        for port in self._ports:
            port.prefer(frozenset())
        if self._failsafe and self._armed_for:
            self._armed_for = 0.0
            try:
                self._failsafe.arm(0.0, [])
            except OSError:
                return  # If it steps in all the same, it says so.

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
