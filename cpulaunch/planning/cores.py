"""Choose the cores that a request may use, in the order in which they are handed out."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Machine, Request, counted
from cpulaunch.errors import UsageError


class Core(NamedTuple):
    """The usable CPUs of one physical core. Sorting puts neighbours together, fast cores first."""

    kind: int  # no worker gets two; at first 0 for fast cores and 1 for efficiency cores
    socket: int  # the package in which this core's node begins
    node: int
    efficient: bool
    l3: int
    cpus: tuple[int, ...]


Share = list[Core]  # the cores that one worker gets
Node = list[Core]  # a NUMA node's cores of one kind

NO_NODE = -1


def cpus_of(cores: Iterable[Core]) -> CpuSet:
    return CpuSet(cpu for core in cores for cpu in core.cpus)


def by_node(cores: Sequence[Core]) -> list[list[Core]]:
    """Split sorted cores where the node or the kind changes."""
    return [list(run) for _, run in groupby(cores, lambda core: (core.kind, core.node))]


def cores_within(machine: Machine, cpus: CpuSet) -> list[Core]:
    """List the machine's cores that have any of `cpus`, each with only those.

    Of cores with CPUs 0,2 and 1,3, the CPUs 0-2 leave 0,2 and 1.
    """
    package_of = _group_names(machine.packages or ())
    l3_of = _group_names(machine.l3 or ())
    node_of = {}
    socket_of = {}
    for node, members in (machine.nodes or {}).items():
        for cpu in members:
            node_of[cpu] = node
        if members:
            socket_of[node] = package_of.get(min(members), 0)
    cores = []
    for core in machine.cores:
        if usable := tuple(core & cpus):
            first = usable[0]
            node = node_of.get(first, NO_NODE)
            # Without an L3, the package is the nearest thing to a shared cache.
            cache = l3_of.get(first, package_of.get(first, 0))
            efficient = first in machine.efficiency
            cores.append(Core(int(efficient), socket_of.get(node, 0), node, efficient, cache, usable))
    return sorted(cores)


def _group_names(groups: Iterable[CpuSet]) -> dict[int, int]:
    """Name each CPU's group by the group's lowest CPU."""
    names = {}
    for group in groups:
        lowest = min(group)
        for cpu in group:
            names[cpu] = lowest
    return names


def selected_cpus(machine: Machine, request: Request) -> CpuSet:
    """Apply `--core-list` and `--node-id` to the allowed CPUs.

    With nodes 0-3 and 4-7, `--core-list 2-5 --node-id 1` selects 4-5.
    """
    cpus = machine.allowed
    if request.core_list is not None:
        if outside := request.core_list - cpus:
            raise UsageError(f"--core-list names CPU {outside}, outside the allowed set", f"choose among {cpus}")
        cpus = request.core_list
    if request.node_ids is not None:
        nodes = machine.nodes or {0: machine.online}
        usable = NodeSet(node for node, members in nodes.items() if not members.isdisjoint(cpus))
        if missing := request.node_ids - usable:
            among = "in --core-list" if request.core_list else "that is allowed here"
            hint = f"choose among {usable}" if usable else "drop --node-id"
            raise UsageError(f"--node-id names node {missing}, which has no CPU {among}", hint)
        cpus &= {cpu for node in request.node_ids for cpu in nodes[node]}
    return cpus


def kept_and_reserved(cores: Sequence[Core], count: int) -> tuple[list[Core], list[Core]]:
    """Return the cores kept and those set aside: efficiency cores first, then evenly from the largest nodes.

    With nodes 0-3 and 4-6, reserving 2 takes core 3, and then core 6.
    """
    if count >= len(cores):
        raise UsageError(
            f"--reserve-cores {count} leaves none of the {counted(len(cores), 'core')} for the workers",
            f"reserve at most {len(cores) - 1}",
        )
    nodes = by_node(cores)
    reserved = []
    for _ in range(count):
        # Reversed, so that the last of equal nodes gives up a core first.
        candidates = [node for node in reversed(nodes) if node]
        donor = max(candidates, key=lambda node: (node[0].efficient, len(node)))
        reserved.append(donor.pop())
    kept = [core for node in nodes for core in node]
    return kept, reserved
