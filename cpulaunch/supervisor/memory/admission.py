"""Decide which workers may go on loading. Pure.

`sizes` is what each worker that has yet to load has taken, and `peak` is the most that a loaded one took, or 0.
"""

from collections.abc import Mapping

from cpulaunch.core.supervision import SlotId

_NEAR = 0.7  # of the room; the rest is for the worker that goes on alone


def admitted(sizes: Mapping[SlotId, int], free: int, peak: int) -> set[SlotId]:
    """Choose the workers that may run: the furthest, and as many more as have room for the peak.

    While the peak is unknown, all run until the limit is near.
    """
    order, held = sorted(sizes, key=lambda key: (-sizes[key], key)), sum(sizes.values())
    if not peak or any(size > peak for size in sizes.values()):
        return set(order[:1] if held > _NEAR * (held + free) else order)
    chosen = set(order[:1])
    for key in order:
        free -= peak - sizes[key]
        if free >= 0:
            chosen.add(key)
    return chosen


def shortfall(sizes: Mapping[SlotId, int], free: int, peak: int) -> int:
    """Return how much room is missing for every worker to grow as large as one has been seen to."""
    most = max([peak, *sizes.values()])
    return max(0, sum(most - size for size in sizes.values()) - max(0, free))
