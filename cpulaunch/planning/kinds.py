"""Say which kinds of core are kept apart. No worker gets cores that differ in `Core.kind`.

The examples have a prime core 0, middle cores 1-4 and efficiency cores 5-7.
"""

from collections.abc import Sequence
from itertools import groupby

from cpulaunch.core.model import Machine
from cpulaunch.planning.cores import Core


def kinds_present(machine: Machine, cores: Sequence[Core]) -> list[list[Core]]:
    """Group the cores by the machine's kinds, fastest first: 0, 1-4 and 5-7."""
    groups: dict[tuple[bool, int], list[Core]] = {}
    for core in cores:
        place = next((index for index, cpus in enumerate(machine.kinds or ()) if core.cpus[0] in cpus), 0)
        groups.setdefault((core.efficient, place), []).append(core)
    return [groups[key] for key in sorted(groups)]


def by_kind(cores: Sequence[Core]) -> list[list[Core]]:
    """Split sorted cores into the kinds that are kept apart so far."""
    return [list(run) for _, run in groupby(cores, lambda core: core.kind)]


def merged_to_at_most(kinds: Sequence[list[Core]], count: int) -> list[Core]:
    """Return the cores, sorted, with neighbouring kinds joined until at most `count` remain.

    Two kinds are 0-4 and 5-7, because fast and efficiency cores are the last to be joined.
    """
    groups = list(kinds)

    def cost_of_joining(index: int) -> tuple[bool, int]:
        faster, slower = groups[index], groups[index + 1]
        return faster[0].efficient != slower[0].efficient, len(faster) + len(slower)

    while len(groups) > count:
        index = min(range(len(groups) - 1), key=cost_of_joining)
        groups[index : index + 2] = [groups[index] + groups[index + 1]]
    return sorted(core._replace(kind=kind) for kind, group in enumerate(groups) for core in group)
