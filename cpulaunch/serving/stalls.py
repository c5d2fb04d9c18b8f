"""Notice a worker that has stopped accepting connections."""

from cpulaunch.console import Console
from cpulaunch.core.model import Note
from cpulaunch.core.supervision import Phase, SlotId, State
from cpulaunch.host import processes
from cpulaunch.serving.addresses import Addresses
from cpulaunch.serving.health import Health
from cpulaunch.serving.worker_processes import Activity, WorkerProcesses

# In patrols, which are a second apart. One long request is enough to be passed over, but not to be reported.
_PASSED_OVER_AFTER = 2
_REPORTED_AFTER = 5
_REPORTED_DESPITE_COMPUTING_AFTER = 30


class _Stall:
    def __init__(self, waiting: int, activity: Activity, reported: bool) -> None:
        self.waiting = waiting
        self.activity = activity
        self.patrols = 0
        self.reported = reported


class Stalls:
    """A worker accepts if its queue gets shorter, or if it holds a connection that it did not hold before."""

    def __init__(
        self, addresses: Addresses, health: Health | None, console: Console, descendants: WorkerProcesses
    ) -> None:
        self._addresses = addresses
        self._health = health
        self._console = console
        self._descendants = descendants
        self._stalls: dict[SlotId, _Stall] = {}
        self._warned: set[SlotId] = set()

    def forget(self, key: SlotId) -> None:
        self._stalls.pop(key, None)
        self._warned.discard(key)

    def is_passed_over(self, key: SlotId) -> bool:
        stall = self._stalls.get(key)
        return stall is not None and (stall.reported or stall.patrols >= _PASSED_OVER_AFTER)

    def is_reported(self, key: SlotId) -> bool:
        return key in self._stalls and self._stalls[key].reported

    def patrol(self, state: State, now: float) -> None:
        for key in state.ids(Phase.RUNNING):
            seats, pids = self._addresses.seats_of(key), self._descendants.pids_of(key)
            waiting = sum(seat.waiting() for seat in seats if seat.accepts)
            if self._health:
                waiting = max(0, waiting - self._health.open_checks(key))
            stopped = bool(seats and pids) and processes.is_stopped(pids[0])
            before = self._stalls.pop(key, None)
            if not (waiting or stopped):
                continue
            stall = self._stalls[key] = _Stall(waiting, Activity.of(pids, now), reported=stopped)
            if before and waiting >= before.waiting and not stall.activity.accepted_since(before.activity):
                stall.patrols = before.patrols + 1
                computing = stall.activity.computed_since(before.activity)
                stall.reported |= stall.patrols >= (_REPORTED_DESPITE_COMPUTING_AFTER if computing else _REPORTED_AFTER)
            if stall.reported and key not in self._warned:
                self._warned.add(key)
                note = finding(state.slots[key].rank)
                self._console.warn(str(note), note.code, state.slots[key].rank)


def finding(rank: int) -> Note:
    message = f"worker {rank} has stopped accepting connections, and gets no new ones while others serve"
    return Note("not-accepting", message, "--health and --restart replace a worker that hangs", warning=True)
