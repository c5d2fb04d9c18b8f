"""Decide which workers may go on loading. Pure.

All load together until they hold more memory than is left, and then one goes on alone. Once a worker has shown how
much loading takes, as many go on as have room for that.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cpulaunch.core.supervision import SlotId

# A worker that has not grown for this long may be waiting for the others, so its peak so far has to do.
AT_REST = 2.0
PATIENCE = 10.0  # Then one more goes on even without room for that peak: it may be the smaller.
_PATIENCE_ONCE_POSTPONED = 60.0
_TOLERANCE = 1.05
_CAUTION = 4  # times the margin, for a worker that is not expected to fit


class Loader(NamedTuple):
    """A worker that has yet to load. One that has yet to start has no size."""

    size: int = 0
    peak: int = 0
    still_for: float = 0.0  # seconds that it has run without growing
    is_postponed: bool = False  # it was ended once to make room, and has yet to start again


def admitted(loaders: Mapping[SlotId, Loader], free: int, measured_peak: int) -> set[SlotId]:
    """Choose those that may run. `measured_peak` is that of a worker that has loaded, or 0."""
    resting = {key for key, one in loaders.items() if one.still_for >= AT_REST}
    peak = max([measured_peak, *(loaders[key].peak for key in resting)])
    growing = sorted(loaders.keys() - resting, key=lambda key: (-loaders[key].peak, key))
    if not peak or any(loaders[key].peak > peak * _TOLERANCE for key in growing):
        has_room = sum(one.size for one in loaders.values()) <= free
        return resting | {*growing[:1]} | {key for key in growing if has_room and not loaders[key].is_postponed}
    room, chosen = free - sum(peak - loaders[key].peak for key in resting), set()
    for key in growing:
        room -= max(0, peak - loaders[key].size)
        if room >= 0:
            chosen.add(key)
    if growing and not chosen:
        patience = _PATIENCE_ONCE_POSTPONED if loaders[growing[0]].is_postponed else PATIENCE
        if all(loaders[key].still_for >= patience for key in resting):
            chosen.add(growing[0])
    return resting | chosen


def is_running_out(growing: list[Loader], free: int, margin: int, measured_peak: int) -> bool:
    """Return whether the limit is near, and the measured peak does not show that the workers will stop in time."""
    to_come = sum(max(0, measured_peak - one.size) for one in growing)
    if to_come > max(0, free):
        return free < margin * _CAUTION
    return free < margin and any(one.size > measured_peak * _TOLERANCE for one in growing)
