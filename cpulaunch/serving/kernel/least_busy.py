"""The decisions of load steering: who gets the next connection, and when to look again. Pure.

The kernel picks among the chosen workers at random, so choosing all is an even spread. That is the answer in any doubt.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from cpulaunch.core.supervision import Connection, SlotId

_QUEUED_EXTRA = 0.25
_IN_USE_FOR = 1.0  # after a connection's last byte
_BURST_GAP = 0.001  # connections closer than this are one burst
_LONGEST_MEMORY = 32  # of a burst, in lone connections
# The kernel does not tell when a request ends. Looks grow rarer as the last arrival recedes.
SHORTEST_TICK, _USUAL_TICK, _LONGEST_TICK = 0.01, 0.04, 0.25
_SURVEY_INTERVAL, _QUIET_SURVEY = 0.5, 1.0
# The part of a CPU that choosing may take, for each worker and at most, and the seconds' worth that can be saved up.
_PART_OF_A_CPU, _MOST_OF_A_CPU, _SAVED = 0.04, 0.5, 0.25


class Arrivals(NamedTuple):
    """What is remembered of the connections so far."""

    last_at: float = -inf
    burst: int = 1  # connections in the present burst
    last_burst: int = 1  # half of an earlier one, less one for each arrival since


class Decision(NamedTuple):
    """The workers of each port that get its next connection, and when to decide again."""

    preferred: list[set[SlotId]]
    next_look: float
    tick: float  # the longest that it stands


class Budget(NamedTuple):
    """The CPU time that choosing may still take."""

    credit: float = 0.0
    paid_at: float = -inf
    is_spent: bool = False


def is_unanswered(connection: Connection) -> bool:
    """Return whether a connection waits for its first answer. One whose client stays silent does not."""
    return not connection.has_sent and (connection.has_received or connection.last_received < _IN_USE_FOR)


def is_in_use(connection: Connection) -> bool:
    """Return whether an answered connection has carried data lately. A long request on it goes unseen."""
    return connection.has_sent and min(connection.last_received, connection.last_sent) < _IN_USE_FOR


def load(unanswered: int, queued: int, in_use: int, overtaken: float = 0.0, longest_queue: int = 0) -> float:
    """Weigh a worker's connections. Keep-alive ones may cost nothing, so any number weighs less than one request.

    One that is queued weighs a little more than one that was accepted, which may be finished and not yet closed.
    A request that each other worker has `overtaken` several times comes to weigh more than their queues. It never
    outweighs many accepted connections, since a worker that takes several at once may be holding a long poll.
    """
    long_request = (2 + 2 * longest_queue) * max(0.0, overtaken - 1) / (overtaken + 1)
    return unanswered + _QUEUED_EXTRA * queued + in_use / (in_use + 1) + long_request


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


def after_arrival(before: Arrivals, count: int, began: float, now: float) -> Arrivals:
    """Record that `count` connections have come. Counting them lasted from `began` until `now`."""
    if began <= before.last_at + _BURST_GAP:
        return Arrivals(now, before.burst + count, before.last_burst)
    return Arrivals(now, count, max(min(before.burst // 2, _LONGEST_MEMORY), before.last_burst - 1))


def decide(ports: list[dict[SlotId, float]], arrivals: Arrivals, now: float) -> Decision | None:
    """Choose among the workers of each port, given their loads. None means an even spread until the next arrival."""
    loads, since = [one for port in ports for one in port.values()], now - arrivals.last_at
    if not any(loads):
        return None
    tick = min(max(SHORTEST_TICK if min(loads) else _USUAL_TICK, since / 4), _LONGEST_TICK)  # longer if one is idle
    is_in_burst = arrivals.burst > 2 and since < _BURST_GAP
    burst = max(1, arrivals.burst - 1 if is_in_burst else arrivals.burst // 2, arrivals.last_burst)
    next_look = arrivals.last_at + _BURST_GAP if is_in_burst else now + tick
    return Decision([candidates(port, burst) for port in ports], next_look, tick)


def is_survey_due(surveyed_at: float, arrived_at: float, busy_since: float, now: float, is_arrival: bool) -> bool:
    """Return whether to list the connections, which is slow. On an arrival, do so at most once a second."""
    interval = _SURVEY_INTERVAL if arrived_at > surveyed_at and not is_arrival else _QUIET_SURVEY
    return now - surveyed_at >= interval and now > busy_since + _SURVEY_INTERVAL


def after_paying(budget: Budget, cost: float, workers: int, now: float) -> Budget:
    """Add what has been earned since the last choice, and take off the `cost` of this one."""
    part = min(_PART_OF_A_CPU * workers, _MOST_OF_A_CPU)
    credit = min(budget.credit + part * (now - budget.paid_at), part * _SAVED) - cost
    return Budget(credit, now, is_spent=credit <= -part * _SAVED)
