"""Decide when a worker that is to stop gets its signal, from what the kernel tells of its connections. Pure.

A server that handles TERM finishes its own connections, so only those that have had no answer yet are waited for. One
that would die of TERM is also given time for its streams and its keep-alive clients.
"""

from typing import NamedTuple

from cpulaunch.core.supervision import SETTLE, Connection, Held

_LONGEST_PAUSE = 5.0  # in a stream, or before a request


class Drain(NamedTuple):
    """How far one worker's drain has come, in seconds."""

    lasted: float
    queue_empty_for: float
    limit: float  # of the wait for anything but a first request
    is_stop: bool = False  # of the whole launch, whose sender has a deadline of its own

    @property
    def pause(self) -> float:
        return min(_LONGEST_PAUSE, self.limit / 3)


def is_done(drain: Drain, held: Held) -> bool:
    """Return whether the worker should get its signal now."""
    is_overdue = drain.lasted >= drain.limit
    if drain.queue_empty_for < SETTLE and not is_overdue:
        return False
    if drain.is_stop and held.handles_term and (is_overdue or drain.queue_empty_for >= drain.pause):
        return True  # The rest of the time is for its own shutdown.
    return not any(_is_awaited(one, drain, held.handles_term or is_overdue) for one in held.connections)


def _is_awaited(connection: Connection, drain: Drain, only_if_unanswered: bool) -> bool:
    """Return whether a connection may have a request under way. Late ones do not count, or the drain might not end."""
    if not connection.has_sent:
        age = connection.last_sent
        return age > drain.queue_empty_for - SETTLE and (connection.has_received or age < drain.pause)
    if only_if_unanswered:
        return False
    cut_off = drain.queue_empty_for - drain.pause  # A keep-alive client has one pause to ask again.
    if connection.last_received < connection.last_sent:
        return connection.last_sent > cut_off
    return connection.last_received > cut_off and connection.last_sent < drain.pause
