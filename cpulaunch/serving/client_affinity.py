"""`--balance clients`: a hash of the client's address picks a rank, and so the same worker each time. Pure."""

from collections.abc import Mapping

from cpulaunch.core.supervision import SlotId, State
from cpulaunch.serving.readiness import judge


def worker_of_each_rank(state: State, accepting: Mapping[SlotId, judge.Verdict]) -> list[SlotId]:
    """Return the worker for each rank's clients. Only a rank that does not serve has its clients sent elsewhere."""
    ranked = {key: verdict.preference for key, verdict in accepting.items() if verdict.preference}
    own = {state.slots[key].rank: key for key in sorted(ranked, key=ranked.__getitem__)}
    stand_ins = [own[rank] for rank in sorted(own)]
    return [own.get(rank, stand_ins[rank % len(own)]) for rank in sorted(state.wanted)] if own else []
