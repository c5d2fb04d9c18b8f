"""Count how many workers fit in memory, and word the message for when too few do."""

from typing import NamedTuple

from cpulaunch.core.model import Memory, mebibytes

_HEADROOM = 1.1  # for what a worker allocates once requests come
_LEAST_MARGIN, _MOST_MARGIN = 8 << 20, 128 << 20


class Size(NamedTuple):
    """The memory that one more worker takes: once it has loaded, and at most while it loads."""

    settled: int
    peak: int

    def __str__(self) -> str:
        peak = f", and {mebibytes(self.peak)} while it loads" if self.peak > self.settled * 1.02 else ""
        return f"a worker takes {mebibytes(self.settled)}{peak}"


def margin(memory: Memory) -> int:
    """Return how close to the limit counts as reaching it, since a worker grows between two measurements."""
    return max(_LEAST_MARGIN, min(memory.limit // 32, _MOST_MARGIN))


def how_many(room: int, size: Size) -> int:
    """Count the workers that `room` holds if they load one after another."""
    return max(0, (room - max(size)) // max(1, size.settled) + 1)


def with_headroom(room: int, memory: Memory, size: Size) -> int:
    """Count the workers that fit with room left for requests, and for mapped weights to stay in the page cache."""
    return max(1, how_many(room - memory.mapped - margin(memory), size._replace(settled=int(size.settled * _HEADROOM))))


def may_start_again(room: int, left: int, peak: int, memory: Memory) -> bool:
    """Return whether one worker has room beside the `left` bytes of files that ended workers leave."""
    return not left or room - left - margin(memory) >= peak


def limit_of(memory: Memory) -> str:
    return f"the limit is {mebibytes(memory.limit)} ({memory.source})"


def shortage(
    count: int, fits: int, size: object, memory: Memory, could_preload: bool, left: int = 0
) -> tuple[str, str]:
    """Return the cause and the remedy for the message that fewer than `count` workers fit."""
    figures = f"{size}, and {limit_of(memory)}"
    if left:
        files = f"the {mebibytes(left)} of their files in /dev/shm leave no room to start even one again"
        return (
            f"{count} workers do not fit in memory, and {files}: {figures}",
            "delete those files, and ask for fewer workers",
        )
    if not fits:
        return f"not even one worker fits in memory: {figures}", "raise the memory limit"
    if fits >= count:
        remedy = "ask for fewer workers, or raise the limit; if they use less memory once loaded, add --start in-turn"
        return f"{count} workers cannot load at once: {figures}", remedy
    preload = ", add --preload to share libraries and weights" if could_preload else ""
    remedy = f"{fits} would fit, so ask for that many{preload}, or raise the limit"
    return f"{count} workers do not fit in memory: {figures}", remedy
