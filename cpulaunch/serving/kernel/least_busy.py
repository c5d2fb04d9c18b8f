"""Choose the workers that get the next connection. Pure.

The kernel picks among them at random, so choosing all is an even spread, and that is what any doubt comes to.
"""

from collections.abc import Collection, Mapping

from cpulaunch.core.supervision import Connection, SlotId

_MOST_OF_A_SHARE, _MOST_AHEAD = 1.25, 16.0
_QUEUED_EXTRA = 0.25
_IN_USE_FOR = 1.0  # after a connection's last byte


def is_unanswered(connection: Connection) -> bool:
    """A connection that has had no answer is work for certain, unless its client stays silent."""
    return not connection.has_sent and (connection.has_received or connection.last_received < _IN_USE_FOR)


def is_in_use(connection: Connection) -> bool:
    """Its client may have sent what needs no answer, so a long request on a reused connection goes unseen."""
    return connection.has_sent and min(connection.last_received, connection.last_sent) < _IN_USE_FOR


def load(unanswered: int, queued: int, in_use: int) -> float:
    """Keep-alive connections and WebSockets may cost nothing, so any number of them weighs less than one request.

    One that is queued weighs a little more than one that was accepted, which may be finished and not yet closed.
    """
    return unanswered + _QUEUED_EXTRA * queued + in_use / (in_use + 1)


def candidates(loads: Mapping[SlotId, float], burst: int) -> set[SlotId]:
    """Take the least loaded, and as many more as it takes to level a `burst` that comes before the next choice."""
    chosen: set[SlotId] = set()
    total = burst - 1.0
    for key in sorted(loads, key=loads.__getitem__):
        if chosen and loads[key] * len(chosen) > total + 1e-9:
            break
        chosen.add(key)
        total += loads[key]
    return chosen


class Shares:
    """A worker that fails at once always looks idle. So none gets much more than an even share."""

    def __init__(self) -> None:
        self._ahead: dict[SlotId, float] = {}

    def count(self, key: SlotId, workers: Collection[SlotId]) -> None:
        """One connection has gone to `key`."""
        due = _MOST_OF_A_SHARE / len(workers)
        self._ahead = {one: max(0.0, self._ahead.get(one, 0.0) + (one == key) - due) for one in workers}

    def within(self, loads: Mapping[SlotId, float]) -> Mapping[SlotId, float]:
        return {key: one for key, one in loads.items() if self._ahead.get(key, 0.0) < _MOST_AHEAD} or loads
