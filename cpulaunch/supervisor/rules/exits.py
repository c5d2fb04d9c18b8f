"""Decide what follows an exit that nobody asked for: a restart, a worker that stays down, or the launch's end."""

from cpulaunch.core.supervision import DEFAULT_MAX_RESTARTS, UP, Phase, Slot, SlotId, in_a_row
from cpulaunch.supervisor.rules.events import Exit, Report
from cpulaunch.supervisor.rules.turn import Turn

MAX_BACKOFF = 10.0
SLOW_RETRY = 30.0  # between the starts of a worker that keeps failing while others serve
FAILED_WITH_ZERO = 1  # the launch's status, if it ends for a worker whose own was 0


def is_failure(turn: Turn, slot: Slot, ending: Exit) -> bool:
    """Return whether an exit is a failure. Under `--restart`, even status 0 is one in a worker that is to serve."""
    return bool(ending.status) or (turn.policy.restart != "no" and _must_serve(turn, slot))


def _must_serve(turn: Turn, slot: Slot) -> bool:
    return slot.must_serve or turn.state.must_serve


def restart(turn: Turn, ending: Exit, slot: Slot) -> bool:
    """Schedule the worker's next start, and return True. Return False if it has had all its restarts."""
    lived = turn.now - slot.spawned
    slot = slot._replace(restarts=in_a_row(slot.restarts, lived), failures=in_a_row(slot.failures, lived))
    # A server that ends itself after so many requests has shown that it can restart.
    has_recycled = slot.phase is Phase.RUNNING and not ending.status
    failures = slot.failures + 1 if is_failure(turn, slot, ending) and not has_recycled else 0
    first_delay = turn.policy.restart_delay
    doublings = 0 if has_recycled else min(slot.restarts, 30)
    delay, detail = min(first_delay * 2**doublings, max(MAX_BACKOFF, first_delay)), ""
    if turn.policy.max_restarts is not None:
        if slot.restarts >= turn.policy.max_restarts:
            return False
    elif failures > DEFAULT_MAX_RESTARTS:
        if not _another_may_serve(turn, ending.slot):
            return False
        delay, detail = max(SLOW_RETRY, first_delay), " and keeps failing, while the others go on"
    turn.slots[ending.slot] = Slot(
        slot.rank,
        deadline=turn.now + delay,
        restarts=slot.restarts + 1,
        failures=failures,
        last_status=ending.status or (FAILED_WITH_ZERO if failures else 0),
        late=True,
        on_trial=slot.on_trial,
        must_serve=slot.must_serve,
    )
    message = f"worker {slot.rank} {ending.cause}{detail}; restarting it in {delay:g} s"
    turn.actions.append(Report(message, "restarting", slot.rank))
    return True


def _another_may_serve(turn: Turn, key: SlotId) -> bool:
    """Return whether another worker serves, or is on its way to that with restarts left."""
    others = [turn.slots[other] for other in turn.state.ids(Phase.WAITING, *UP) - {key}]
    return any(
        slot.phase is Phase.RUNNING or (_must_serve(turn, slot) and slot.failures <= DEFAULT_MAX_RESTARTS)
        for slot in others
    )
