"""The lifecycle's one rule for a change: a worker that serves is never given up for one that does not.

A change first adds the ranks that are missing, then replaces the stale workers one at a time, and retires the ranks
that are too many last. The first new worker that fails stops it.
"""

from math import inf

from cpulaunch.core.supervision import LEAVING, UP, Change, Phase, Slot, SlotId
from cpulaunch.supervisor.rules.events import ChangeEnded, ChangeRequested, ChangeStopped, Report
from cpulaunch.supervisor.rules.turn import Turn


def begin(turn: Turn, event: ChangeRequested) -> None:
    wanted = event.change.wanted
    turn.state = turn.state._replace(change=event.change)
    for key, slot in list(turn.slots.items()):
        left_by_a_failed_change = slot.phase is Phase.STARTING and slot.on_trial
        if slot.rank not in wanted or slot.phase in LEAVING:
            turn.slots[key] = slot._replace(on_trial=False)
        elif slot.phase in (Phase.WAITING, Phase.DONE):
            turn.slots[key] = _newcomer(turn, slot.rank)
        elif left_by_a_failed_change or (slot.phase in UP and key in event.stale):
            turn.slots[key] = slot._replace(stale=True, on_trial=False, deadline=inf)
    for rank in sorted(wanted - {slot.rank for slot in turn.slots.values() if slot.phase not in LEAVING}):
        turn.add(_newcomer(turn, rank))


def _newcomer(turn: Turn, rank: int, replaces: SlotId | None = None) -> Slot:
    return Slot(rank, deadline=turn.now, late=True, on_trial=True, replaces=replaces, must_serve=True)


def refill(turn: Turn, key: SlotId) -> None:
    """Free a retired worker's slot, or if it was stopped ahead of its successor, start that one there."""
    slot = turn.slots[key]
    if slot.stale:
        turn.slots[key] = _newcomer(turn, slot.rank)
    else:
        del turn.slots[key]


def advance(turn: Turn) -> None:
    """Take the change's next step, if the last one is complete."""
    change = turn.state.change
    if change is None:
        return
    if turn.state.stopping:
        _end(turn, change.failure or "the launch stopped during the change")
        return
    _retire_predecessors(turn)
    if turn.state.ids(*LEAVING):
        return
    if change.failure:
        _end(turn, change.failure)
        return
    _await_restarts(turn, change)
    if any(_is_awaited(slot) for slot in turn.slots.values()):
        return
    stale = [key for key, slot in turn.slots.items() if slot.stale]
    surplus = [key for key, slot in turn.slots.items() if slot.rank not in change.wanted]
    if stale:
        # Those that do not serve go first, since that costs nothing.
        _replace(turn, min(stale, key=lambda key: (turn.slots[key].serves, turn.slots[key].rank)), change)
    elif turn.state.serving and turn.state.serving <= set(surplus):
        stop(turn, None, "none of the workers that would remain is ready to serve")
    else:
        turn.state = turn.state._replace(wanted=change.wanted)
        for key in surplus:
            _remove(turn, key)
        if not turn.state.ids(*LEAVING):
            _end(turn, None)
    if turn.state.change and turn.state.change.failure:
        advance(turn)


def _await_restarts(turn: Turn, change: Change) -> None:
    """Make the change wait for workers that are restarting, since they load the same release as its own."""
    predecessors = {slot.replaces for slot in turn.slots.values()}
    for key, slot in turn.slots.items():
        if slot.rank not in change.wanted or slot.stale or _is_awaited(slot) or key in predecessors:
            continue
        if slot.phase is Phase.WAITING:
            turn.slots[key] = _newcomer(turn, slot.rank)
        elif slot.phase is Phase.STARTING:
            turn.slots[key] = slot._replace(on_trial=True, restarts=0, deadline=turn.now + turn.policy.time_to_serve)


def _is_awaited(slot: Slot) -> bool:
    return slot.on_trial and slot.phase in (Phase.WAITING, Phase.STARTING) and not slot.restarts


def _retire_predecessors(turn: Turn) -> None:
    for key, slot in list(turn.slots.items()):
        if slot.serves and slot.replaces is not None:
            turn.slots[key] = slot._replace(replaces=None)
            if slot.replaces in turn.slots:
                _remove(turn, slot.replaces)


def _replace(turn: Turn, key: SlotId, change: Change) -> None:
    slot = turn.slots[key]
    others = turn.state.ids(Phase.WAITING, *UP) - {key}
    if slot.phase in UP and change.overlap:  # One that does not serve just now may be only busy.
        turn.slots[key] = slot._replace(stale=False)
        turn.add(_newcomer(turn, slot.rank, replaces=key))
    elif others and turn.state.serving == {key}:
        stop(turn, None, f"worker {slot.rank} is the only one that serves, and would have to stop first")
    else:
        turn.replace(key)


def _remove(turn: Turn, key: SlotId) -> None:
    slot = turn.slots[key] = turn.slots[key]._replace(stale=False, on_trial=False, replaces=None)
    if slot.phase in UP:
        turn.replace(key)
    elif slot.phase not in LEAVING:
        del turn.slots[key]


def stop(turn: Turn, blamed: SlotId | None, failure: str) -> None:
    """Give the change up, and take away what it has added that has no place in the earlier plan."""
    change = turn.state.change
    if change is None or change.failure:
        return
    # After stop-first, an added worker may be the only one that serves. Then the new plan has to stay.
    serving_ranks = {turn.slots[key].rank for key in turn.state.serving}
    keeps_new_plan = change.wanted == turn.state.wanted or (
        serving_ranks and serving_ranks.isdisjoint(turn.state.wanted)
    )
    wanted = change.wanted if keeps_new_plan else turn.state.wanted
    turn.state = turn.state._replace(wanted=wanted, change=change._replace(failure=failure))
    rank = None if blamed is None else turn.slots[blamed].rank
    turn.actions += [
        Report(f"the change stops: {failure}", "change-failed", rank),
        ChangeStopped(blamed, not keeps_new_plan),
    ]
    for key, slot in list(turn.slots.items()):
        if slot.rank not in wanted or slot.replaces in turn.slots:
            _remove(turn, key)
        elif slot.phase is Phase.STARTING:
            turn.slots[key] = slot._replace(
                stale=False, deadline=inf
            )  # It may yet serve, and nobody else has its rank.
        elif slot.phase not in LEAVING:
            turn.slots[key] = slot._replace(stale=False)


def give_up(turn: Turn, reason: str) -> None:
    """Stop a change that is no longer wanted, unless all its new workers serve and it only waits for old ones to end.

    Its workers that do not serve yet are killed, since one that hangs would hold up the next change. Where such a
    worker has no predecessor left, another starts in its place, on the earlier release.
    """
    change = turn.state.change
    if change is None or turn.state.stopping:
        return
    unfinished = [key for key, slot in turn.slots.items() if slot.stale or _is_awaited(slot)]
    if not (unfinished or change.failure or change.wanted != turn.state.wanted):
        return
    loading = {key: slot for key, slot in turn.slots.items() if slot.phase is Phase.STARTING and slot.on_trial}
    for key, slot in loading.items():
        turn.slots[key] = slot._replace(replaces=None)
        turn.kill(key)
    stop(turn, None, reason)
    for key, slot in loading.items():
        is_needed = slot.rank in turn.state.wanted and slot.replaces not in turn.slots
        turn.slots[key] = turn.slots[key]._replace(stale=is_needed)


def _end(turn: Turn, failure: str | None) -> None:
    cut_short = turn.state.change.cut_short if turn.state.change else frozenset()
    turn.state = turn.state._replace(change=None)
    for key, slot in turn.slots.items():
        turn.slots[key] = slot._replace(stale=False, on_trial=slot.on_trial and failure is not None)
    turn.actions.append(ChangeEnded(failure, cut_short))
