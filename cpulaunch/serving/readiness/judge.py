"""Decide a worker's state from what it has told and what has been seen. Pure: this is the only place that does."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from cpulaunch.core.supervision import UP, Phase, Slot, SlotId
from cpulaunch.jobs.settings import Settings, Source

STATES = ("waiting", "running", "starting", "serving", "unresponsive", "draining", "stopping", "ended")
# Seconds for which connections wait and the worker accepts none. One long request is enough for the first.
PASSED_OVER_AFTER, REPORTED_AFTER = 2.0, 5.0
SLOW_START = 30.0  # A worker that does not serve by then is named, with what is missing.
# Servers answer --request with these while they load: MLServer and Triton with 400, and a proxy with 502.
LOADING = frozenset({400, 404, 429, 502, 503, 504})
CUT_SHORT, NOT_HTTP = 0, 1  # in place of a status
REFUSING_FOR = 10.0  # A worker that has kept to any other status for this long has failed.

_STATE_OF_PHASE = {
    Phase.WAITING: "waiting",
    Phase.DRAINING: "draining",
    Phase.STOPPING: "stopping",
    Phase.DONE: "ended",
}


class Rules(NamedTuple):
    """How the workers of one launch are judged."""

    source: Source
    ready_after: float = 0.0
    health_timeout: float = inf
    needs_answer: bool = False  # to --request, beside what the source shows


class Answer(NamedTuple):
    """The last status that one port gave to `--request`, and the first and last time that it did so in a row."""

    status: int
    first: float
    last: float


class Observation(NamedTuple):
    """All that is known of one worker."""

    ports: int = 0  # that it was given, or has been seen to accept on; 1 if one is still to come
    accepting: int = 0  # those of them on which it has accepted a connection
    earlier_ports: int = 0  # of the worker that last served in its place
    notified: bool = False
    healthy: bool = False  # its last answer to --health was a 2xx
    healthy_at: float | None = None  # of the last 2xx that came from this worker for certain
    advanced_at: float = -inf  # when it was last seen to answer anyone, or to take connections from a queue
    stuck_since: float = inf  # connections have waited since then, and it has taken none
    answers: tuple[Answer | None, ...] = ()  # to --request, for each port
    answered_at: float | None = None  # when it answered --request with a 2xx


class Verdict(NamedTuple):
    """A worker's state. `preference` ranks it for new connections, and is None for one that must get none."""

    state: str
    preference: tuple[bool, bool] | None = None
    is_hung: bool = False
    is_not_accepting: bool = False
    can_be_replaced: bool = True  # something would show that a successor serves
    awaits_answer: bool = False  # all that is missing is its answer to --request
    is_refusing: bool = False  # it keeps giving that request an error


def rules(settings: Settings) -> Rules:
    serving, ready_after = settings.serving, settings.policy.ready_after or 0.0
    return Rules(settings.readiness_source, ready_after, serving.health_timeout, serving.request is not None)


def judge(rules: Rules, slot: Slot, seen: Observation, now: float) -> Verdict:
    is_known = rules.source is not Source.PORT or seen.ports > 0
    if slot.phase not in UP:
        return Verdict(_STATE_OF_PHASE[slot.phase], can_be_replaced=is_known or slot.phase is not Phase.WAITING)
    is_loaded = _serves(rules, slot, seen, now)
    awaits_answer = is_loaded and _lacks_answer(rules, seen)
    serves = is_loaded and not awaits_answer
    if serves:
        state = "serving"
    elif not is_known:
        state = "running"
    else:
        state = "starting" if slot.phase is Phase.STARTING else "unresponsive"
    stuck_for = now - seen.stuck_since
    # A successor can still be taken away, so it gets connections only if no other does.
    preference = slot.replaces is None, stuck_for < PASSED_OVER_AFTER
    return Verdict(
        state,
        preference if serves or rules.source is Source.PORT else None,
        is_hung=now >= hung_at(rules, seen),
        is_not_accepting=stuck_for >= REPORTED_AFTER,
        can_be_replaced=is_known,
        awaits_answer=awaits_answer,
        is_refusing=awaits_answer and _is_refusing(seen.answers),
    )


def _lacks_answer(rules: Rules, seen: Observation) -> bool:
    return rules.needs_answer and seen.answered_at is None


def _is_refusing(answers: tuple[Answer | None, ...]) -> bool:
    """Return whether a worker keeps refusing the request. Of several ports one may be for other work, and say so."""
    lasting = [one.status for one in answers if one and one.last >= one.first + REFUSING_FOR]
    refusals = [status for status in lasting if status not in LOADING and status != NOT_HTTP]
    return 500 in refusals or 0 < len(refusals) == len(answers)


def _serves(rules: Rules, slot: Slot, seen: Observation, now: float) -> bool:
    if rules.source is Source.REQUEST:
        return True
    if rules.source is Source.HEALTH:
        return seen.healthy
    if rules.source is Source.NOTIFY:
        return seen.notified and seen.accepting >= seen.ports  # gunicorn reports before its app has loaded.
    if rules.source is Source.TIME:
        return slot.phase is Phase.RUNNING or now >= slot.spawned + rules.ready_after
    is_new = slot.on_trial and slot.phase is Phase.STARTING
    return seen.accepting >= max(1, seen.ports, seen.earlier_ports if is_new else 0)


def hung_at(rules: Rules, seen: Observation) -> float:
    """Return when a worker counts as hung: never before its first 2xx, nor while it answers others.

    `--request` may make it load its model, so the clock starts only once that has been answered too.
    """
    if seen.healthy_at is None or _lacks_answer(rules, seen):
        return inf
    answered_at = -inf if seen.answered_at is None else seen.answered_at
    return max(seen.healthy_at, answered_at, seen.advanced_at if seen.healthy else -inf) + rules.health_timeout


def receivers(accepting: Mapping[SlotId, Verdict]) -> set[SlotId]:
    """Choose, of the workers that accept on a port, those that get its new connections."""
    best = max((verdict.preference for verdict in accepting.values() if verdict.preference), default=None)
    return {key for key, verdict in accepting.items() if best and verdict.preference == best}
