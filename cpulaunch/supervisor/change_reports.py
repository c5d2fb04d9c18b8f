"""What a command that waits for a change is told: the worker that it is at, and what the new ones have shown."""

import time
from collections.abc import Iterator
from math import inf

from cpulaunch.core.model import Note
from cpulaunch.core.supervision import LEAVING, Phase, SlotId, State
from cpulaunch.serving.service import Service

_SLOW_TO_LEAVE = 6.0
_REMINDER = 10.0  # between two lines about a new worker that does not serve yet


class Progress:
    """Describes the workers that one change waits for."""

    def __init__(self, service: Service, total: int = 0) -> None:
        self._service = service
        self._total = total
        self._named_as_slow: set[SlotId] = set()
        self._last_named: dict[SlotId, float] = {}
        self.ranks: set[int] = set()  # in which the change has started a worker

    def started(self, key: SlotId, rank: int) -> str:
        """Return the line for a new worker."""
        self.ranks.add(rank)
        self._last_named[key] = time.monotonic()
        return f"starting the new worker {rank} ({len(self.ranks)} of {max(self._total, len(self.ranks))})"

    def slow_to_serve(self, state: State) -> Iterator[str]:
        """Yield a line, now and then, for each new worker that does not serve yet."""
        now = time.monotonic()
        for key in sorted(state.ids(Phase.STARTING) & self._last_named.keys()):
            if now >= self._last_named[key] + _REMINDER:
                self._last_named[key], slot = now, state.slots[key]
                why = self._service.why_not_serving(key, state)
                yield f"the new worker {slot.rank} does not serve after {now - slot.spawned:.0f} s: {why}"

    def slow_to_leave(self, state: State) -> Iterator[str]:
        """Yield one line for each worker that is slow to leave, in a change or in a stop."""
        for key in state.ids(*LEAVING) - self._named_as_slow:
            slot = state.slots[key]
            if time.monotonic() >= slot.since + _SLOW_TO_LEAVE and slot.deadline < inf:
                self._named_as_slow.add(key)
                limit = (
                    f"{state.grace:g} s" if state.stopping else f"--drain-timeout ({state.policy.drain_timeout:g} s)"
                )
                who = f"{'' if state.stopping else 'the old '}worker {slot.rank}"
                way_out = "; Ctrl-C again kills it" if state.interrupted else ""
                yield f"waiting for {who} to finish, for up to {limit}{way_out}"


def cut_short(rank: int) -> Note:
    message = f"the old worker {rank} was killed, or ended with connections open, so requests may be lost"
    return Note(
        "cut-short", message, "raise --drain-timeout, or for keep-alive clients use --balance requests", warning=True
    )
