"""Supervision as a pure function: `step(state, event, now)` returns the next state and what to do."""

from math import inf
from signal import SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM

from cpulaunch.core.model import counted
from cpulaunch.core.supervision import (
    DRAIN_PART,
    HEALTHY_AFTER,
    LEAVING,
    POLL,
    SETTLE,
    UP,
    Phase,
    Policy,
    Slot,
    SlotId,
    State,
)
from cpulaunch.supervisor.rules import exits, rollout
from cpulaunch.supervisor.rules.events import (
    Action,
    ChangeGivenUp,
    ChangeRequested,
    Drained,
    Event,
    Exit,
    Exited,
    HungUp,
    Paused,
    PortKnown,
    Report,
    Send,
    Serving,
    Spawn,
    StartOver,
    StopRequested,
)
from cpulaunch.supervisor.rules.turn import Turn

SPAWNS_PER_STEP = 16  # so that a stop is noticed while thousands of workers start

_ALIVE = *UP, *LEAVING


def begin(policy: Policy, ranks: frozenset[int], must_serve: bool = False) -> State:
    slots = {key: Slot(rank) for key, rank in enumerate(sorted(ranks))}
    return State(policy, slots, ranks, next_id=len(slots), must_serve=must_serve)


def next_wake(state: State, now: float, held: frozenset[int] = frozenset()) -> float:
    """Return when the next Tick is due."""
    deadlines = [slot.deadline for slot in state.slots.values() if not _is_held(slot, held)]
    if state.ids(Phase.DRAINING):
        deadlines.append(now + POLL)
    return min(deadlines, default=inf)


def _is_held(slot: Slot, held: frozenset[int]) -> bool:
    return slot.phase is Phase.WAITING and slot.rank in held


def step(state: State, event: Event, now: float) -> tuple[State, list[Action]]:
    """Apply an event, then move the actual workers toward the wanted ones."""
    turn = Turn(state, now)
    if isinstance(event, Exited):
        for ending in event.exits:
            _exited(turn, ending)
    elif isinstance(event, StopRequested):
        _stop_requested(turn, event)
    elif isinstance(event, StartOver):
        _start_over(turn, event)
    elif isinstance(event, ChangeRequested):
        rollout.begin(turn, event)
    elif isinstance(event, ChangeGivenUp):
        rollout.give_up(turn, event.reason)
    elif isinstance(event, HungUp):
        turn.state = turn.state._replace(hung_up=True)
    elif isinstance(event, PortKnown):
        turn.state = turn.state._replace(drains=True)
    elif isinstance(event, Serving):
        _serving(turn, event)
    elif isinstance(event, Drained):
        _drained(turn, event)
    elif isinstance(event, Paused):
        _paused(turn, event)
    else:
        _tick(turn, event.held)
    rollout.advance(turn)
    if turn.state.finished and turn.state.failed and not state.finished:
        listed = ", ".join(f"{rank} (status {status})" for rank, status in turn.state.failed)
        turn.actions.append(Report(f"the workers that failed: {listed}", "failures", error=True))
    if turn.state.finished and not turn.state.stopping:
        # Work that a failed change has left undone must not look like work that succeeded.
        turn.fail_unless_failed(max((slot.last_status for slot in turn.slots.values()), default=0))
    return turn.state, turn.actions


def _exited(turn: Turn, ending: Exit) -> None:
    key, slot = ending.slot, turn.slots[ending.slot]
    if slot.phase is Phase.RUNNING and turn.now >= slot.since + HEALTHY_AFTER and turn.state.change is None:
        slot = slot._replace(on_trial=False)
    turn.slots[key] = slot._replace(last_status=ending.status)
    turn.enter(key, Phase.DONE)
    if slot.phase is Phase.STOPPING and ending.unanswered:
        _cut_short(
            turn,
            slot,
            f"ended on {counted(ending.unanswered, 'open connection')}, maybe in the middle of a request",
            "unanswered",
        )
    if turn.state.stopping:
        turn.fail_unless_failed(ending.status)
        if ending.status not in (0, 128 + slot.signal, 128 + SIGPIPE, 128 + SIGHUP):
            turn.actions.append(Report(f"worker {slot.rank} {ending.cause}", "exited", slot.rank, error=True))
        return
    if slot.starts_again:
        turn.slots[key] = Slot(slot.rank, deadline=turn.now)
        if slot.rank not in turn.state.wanted:
            del turn.slots[key]
        return
    if slot.phase in LEAVING:
        rollout.refill(turn, key)
        return
    if ending.is_repeated is not None:
        if ending.is_repeated:
            turn.slots[key] = Slot(slot.rank, deadline=turn.now, late=True)
        return
    turn.slots[key] = turn.slots[key]._replace(stale=False)
    if _fails_its_trial(turn, slot, ending):
        rollout.stop(turn, key, f"new worker {slot.rank} {ending.cause}")
        if key not in turn.slots:
            return
    elif turn.state.hung_up and ending.status == 128 + SIGHUP:
        _fail(turn, ending, "")
        return
    has_failed = exits.is_failure(turn, slot, ending)
    if ending.is_for_memory and slot.on_trial and slot.phase is Phase.STARTING:
        _give_up(turn, ending, "")  # It would only run out again.
    elif turn.policy.restart == "always" or (turn.policy.restart == "on-failure" and has_failed):
        if not exits.restart(turn, ending, slot) and has_failed:
            ending = ending._replace(status=ending.status or exits.FAILED_WITH_ZERO)
            turn.slots[key] = turn.slots[key]._replace(last_status=ending.status)
            _give_up(turn, ending, " and keeps failing (see --max-restarts)")
    elif has_failed:
        _give_up(turn, ending, "")
    elif slot.phase is Phase.RUNNING and slot.must_serve:
        message = f"worker {slot.rank} has served, and {ending.cause}; --restart on-failure would start it again"
        turn.actions.append(Report(message, "exited", slot.rank))


def _fails_its_trial(turn: Turn, slot: Slot, ending: Exit) -> bool:
    """Return whether an exit fails the change. Under `--restart always`, status 0 after serving does not."""
    is_routine = turn.policy.restart == "always" and slot.serves and not ending.status
    return turn.state.change is not None and slot.on_trial and not is_routine


def _give_up(turn: Turn, ending: Exit, detail: str) -> None:
    """Leave a failed worker down, and stop the launch unless a change started it or `--keep-going` is set."""
    slot = turn.slots[ending.slot]
    has_others = bool(turn.state.ids(Phase.WAITING, *UP))
    if turn.policy.keep_going:
        message = f"worker {slot.rank} {ending.cause}{detail}{'; the others go on' if has_others else ''}"
        turn.actions.append(Report(message, "exited", slot.rank, error=True))
        turn.state = turn.state._replace(failed=(*turn.state.failed, (slot.rank, ending.status)))
        turn.fail_unless_failed(ending.status)
    elif slot.on_trial and has_others:
        message = f"worker {slot.rank} {ending.cause}{detail}; the others go on, and `cpulaunch reload` starts it again"
        turn.actions.append(Report(message, "exited", slot.rank, error=True))
    else:
        _fail(turn, ending, detail)


def _fail(turn: Turn, ending: Exit, detail: str) -> None:
    rank = turn.slots[ending.slot].rank
    if ending.status != 128 + SIGPIPE:  # A reader that has seen enough is no news.
        others = "; stopping the others" if turn.state.ids(*_ALIVE) else ""
        turn.actions.append(Report(f"worker {rank} {ending.cause}{detail}{others}", "exited", rank, error=True))
    turn.fail_unless_failed(ending.status)
    _stop_all(turn, SIGTERM, frozenset(), turn.policy.short_grace)


def _stop_requested(turn: Turn, event: StopRequested) -> None:
    again = event.signal == SIGINT and turn.state.interrupted
    turn.state = turn.state._replace(stop_requested=True, interrupted=turn.state.interrupted or event.signal == SIGINT)
    turn.fail_unless_failed(event.status)
    for key in sorted(event.killed):
        turn.kill(key)
    if not turn.state.stopping:
        grace = turn.policy.short_grace if event.status else turn.policy.requested_grace
        if any(slot.phase is Phase.WAITING and not slot.late for slot in turn.slots.values()):
            turn.fail_unless_failed(128 + event.signal)  # Work that never began must not look like a success.
        _stop_all(turn, event.signal, event.informed, grace)
        return
    for key in sorted(turn.state.ids(*_ALIVE)):
        was_draining = turn.slots[key].phase is Phase.DRAINING
        if was_draining:
            turn.signal(key)
        if key not in event.informed and turn.slots[key].deadline == inf:
            turn.enter(key, Phase.STOPPING, turn.now + turn.state.grace)
        if again:
            turn.actions.append(Send(key, SIGKILL))
        elif key not in event.informed and not was_draining:
            turn.actions.append(Send(key, event.signal))


def _stop_all(turn: Turn, signal: int, informed: frozenset[SlotId], grace: float) -> None:
    deadline = turn.now + grace
    turn.state = turn.state._replace(stop_deadline=deadline, grace=grace)
    for key, slot in turn.slots.items():
        if slot.phase is Phase.WAITING:
            turn.enter(key, Phase.DONE)
            turn.fail_unless_failed(slot.last_status)
        elif slot.phase is Phase.STOPPING:
            turn.slots[key] = slot._replace(deadline=min(slot.deadline, deadline))
        elif slot.phase is not Phase.DONE:
            turn.slots[key] = slot._replace(signal=signal)
            if key in informed:
                turn.enter(key, Phase.STOPPING)  # No deadline: in a debugger, Ctrl-C only pauses.
            else:
                turn.retire(key, grace * DRAIN_PART)


def _start_over(turn: Turn, event: StartOver) -> None:
    turn.state = turn.state._replace(wanted=event.wanted, has_served=False)
    for key, slot in sorted(turn.slots.items()):
        if key in event.killed:
            turn.kill(key)
        elif slot.phase in UP:
            turn.retire(key, turn.policy.short_grace)
        if slot.phase in _ALIVE:
            turn.slots[key] = turn.slots[key]._replace(starts_again=True)
        elif slot.rank in event.wanted:
            turn.slots[key] = Slot(slot.rank, deadline=turn.now)
        else:
            del turn.slots[key]
    for rank in sorted(event.wanted - {slot.rank for slot in turn.slots.values()}):
        turn.slots[turn.state.next_id] = Slot(rank, deadline=turn.now)
        turn.state = turn.state._replace(next_id=turn.state.next_id + 1)


def _serving(turn: Turn, event: Serving) -> None:
    for key, slot in turn.slots.items():
        if slot.phase is Phase.RUNNING:
            turn.slots[key] = slot._replace(serves=key in event.slots)
        elif slot.phase is Phase.STARTING and key in event.slots:
            turn.slots[key] = slot._replace(must_serve=slot.must_serve or event.are_servers)
            turn.enter(key, Phase.RUNNING)
    turn.state = turn.state._replace(has_served=turn.state.has_served or turn.state.all_serve)


def _drained(turn: Turn, event: Drained) -> None:
    for key in sorted(turn.state.ids(Phase.DRAINING)):
        if key in event.slots and turn.now >= turn.slots[key].since + SETTLE:
            turn.signal(key)


def _paused(turn: Turn, event: Paused) -> None:
    seconds = event.seconds
    if turn.state.stop_deadline is not None:
        turn.state = turn.state._replace(stop_deadline=turn.state.stop_deadline + seconds)
    for key, slot in turn.slots.items():
        if event.slots is None or key in event.slots:
            turn.slots[key] = slot._replace(deadline=slot.deadline + seconds, spawned=slot.spawned + seconds)


def _cut_short(turn: Turn, slot: Slot, what: str, event: str) -> None:
    change = turn.state.change
    turn.actions.append(Report(f"worker {slot.rank} {what}", event, slot.rank))
    if change:
        turn.state = turn.state._replace(change=change._replace(cut_short=change.cut_short | {slot.rank}))


def _tick(turn: Turn, held: frozenset[int]) -> None:
    limit = "--grace" if turn.state.stopping and turn.state.grace == turn.policy.short_grace else "--drain-timeout"
    due = [key for key, slot in turn.slots.items() if turn.now >= slot.deadline and not _is_held(slot, held)]
    for key in due:
        slot = turn.slots.get(key)
        if slot is None or turn.now < slot.deadline:
            continue  # A change that stopped a moment ago has dealt with it.
        if slot.phase is Phase.STARTING:
            waited = f"new worker {slot.rank} does not serve after {turn.policy.time_to_serve:g} s"
            turn.slots[key] = slot._replace(deadline=inf)
            rollout.stop(turn, key, f"{waited} (see --ready-timeout)")
        elif slot.phase is Phase.DRAINING:
            if turn.now >= slot.since + SETTLE:
                _cut_short(
                    turn,
                    slot,
                    f"still has requests under way, and {limit} is running out; signalling it to stop",
                    "unanswered",
                )
            turn.signal(key)
        elif slot.phase is Phase.STOPPING:
            turn.enter(key, Phase.STOPPING)
            _cut_short(turn, slot, f"is still running after {limit}; killing it", "killing")
            turn.actions.append(Send(key, SIGKILL))
    waiting = turn.state.ids(Phase.WAITING)
    for key in [key for key in due if key in waiting][:SPAWNS_PER_STEP]:
        slot = turn.slots[key] = turn.slots[key]._replace(spawned=turn.now)
        is_awaited = slot.on_trial and turn.state.change is not None
        turn.enter(key, Phase.STARTING, turn.now + turn.policy.time_to_serve if is_awaited else inf)
        turn.actions.append(Spawn(key))
