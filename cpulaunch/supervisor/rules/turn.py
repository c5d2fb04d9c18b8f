"""A scratch copy of the state, which one step of the lifecycle edits, and the moves that all its rules use."""

from math import inf
from signal import SIGKILL

from cpulaunch.core.supervision import Phase, Slot, SlotId, State
from cpulaunch.supervisor.rules.events import Action, Send


class Turn:
    """Collects the next state and the actions that lead to it."""

    def __init__(self, state: State, now: float) -> None:
        self.slots = dict(state.slots)
        self.state = state._replace(slots=self.slots)
        self.policy = state.policy
        self.now = now
        self.actions: list[Action] = []

    def add(self, slot: Slot) -> None:
        self.slots[self.state.next_id] = slot
        self.state = self.state._replace(next_id=self.state.next_id + 1)

    def enter(self, key: SlotId, phase: Phase, deadline: float = inf) -> None:
        serves = phase is Phase.RUNNING
        self.slots[key] = self.slots[key]._replace(phase=phase, since=self.now, deadline=deadline, serves=serves)

    def retire(self, key: SlotId, drain_limit: float) -> None:
        """Send a worker no more connections, and signal it once it has drained or after `drain_limit`."""
        self.enter(key, Phase.DRAINING, self.now + drain_limit)
        if not self.state.drains:
            self.signal(key)

    def replace(self, key: SlotId) -> None:
        """Retire a worker in a change. One that has never served has nothing to finish."""
        self.retire(
            key, self.policy.drain_timeout if self.slots[key].phase is Phase.RUNNING else self.policy.short_grace
        )

    def signal(self, key: SlotId) -> None:
        """Signal a worker. KILL follows at the end of a stop, or in a change after the drain's limit and the grace."""
        deadline = self.state.stop_deadline
        if deadline is None:
            deadline = max(self.slots[key].deadline, self.now + self.policy.short_grace)
        self.enter(key, Phase.STOPPING, deadline)
        self.actions.append(Send(key, self.slots[key].signal))

    def kill(self, key: SlotId) -> None:
        self.slots[key] = self.slots[key]._replace(signal=SIGKILL)
        self.enter(key, Phase.STOPPING)
        self.actions.append(Send(key, SIGKILL))

    def fail_unless_failed(self, status: int) -> None:
        """Set the launch's status, unless an earlier failure has set it."""
        self.state = self.state._replace(status=self.state.status or status)
