"""Read the NUMA nodes: their CPUs, which have memory, and how far apart they are."""

import re
from collections.abc import Mapping

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.host.sysroot import Sysroot

NODE_FOLDER = "/sys/devices/system/node"


def read_nodes(root: Sysroot, online: CpuSet) -> dict[int, CpuSet] | None:
    """Map each node to its online CPUs, or return None on a kernel without NUMA."""
    nodes: dict[int, CpuSet] = {}
    left = set(online)
    for node in root.numbered(NODE_FOLDER, "node"):
        folder = f"{NODE_FOLDER}/node{node}"
        cpus = root.cpus(f"{folder}/cpulist", f"{folder}/cpumap")
        if cpus is None:
            cpus = CpuSet(root.numbered(folder, "cpu"))
        cpus &= online
        if not cpus <= left:
            root.blame(folder, "claims another node's CPUs")
        nodes[node] = cpus & left
        left -= cpus
    return nodes or None


def nodes_with_memory(root: Sysroot, nodes: Mapping[int, CpuSet]) -> NodeSet:
    """Return the nodes that have memory. Where nothing tells, those with CPUs are taken to."""
    if listed := root.parse(f"{NODE_FOLDER}/has_memory", NodeSet.parse):
        return listed & nodes.keys()
    normal = root.parse(f"{NODE_FOLDER}/has_normal_memory", NodeSet.parse)

    def has_memory(node: int) -> bool:
        meminfo = root.text(f"{NODE_FOLDER}/node{node}/meminfo") or ""
        if total := re.search(r"MemTotal:\s*([0-9]*)", meminfo):
            return total[1].strip("0") != ""
        if normal:
            return node in normal
        return bool(nodes[node])

    return NodeSet(filter(has_memory, nodes))


def nearest_memory(root: Sysroot, nodes: Mapping[int, CpuSet], usable: NodeSet) -> dict[int, NodeSet]:
    """For each node with CPUs but no usable memory, find the closest nodes that have some."""
    nearest = {}
    for node, cpus in nodes.items():
        if not cpus or node in usable:
            continue
        distance = _distances_from(root, node, nodes)
        if usable and distance:
            least = min(distance[other] for other in usable)
            nearest[node] = NodeSet(other for other in usable if distance[other] == least)
    return nearest


def read_distances(root: Sysroot, nodes: Mapping[int, CpuSet]) -> dict[int, dict[int, int]] | None:
    """Return the distances between the nodes that have CPUs, or None if they are unknown or leave no choice."""
    with_cpus = [node for node, cpus in nodes.items() if cpus]
    if len(with_cpus) < 3:
        return None
    distances = {}
    for node in with_cpus:
        row = _distances_from(root, node, nodes)
        # A row in which a node is not nearest to itself is in some other order.
        if not row or row[node] != min(row.values()):
            return None
        distances[node] = {other: row[other] for other in with_cpus}
    return distances


def _distances_from(root: Sysroot, node: int, nodes: Mapping[int, CpuSet]) -> dict[int, int] | None:
    row = root.parse(f"{NODE_FOLDER}/node{node}/distance", lambda text: [int(word) for word in text.split()])
    if row and len(row) == len(nodes):
        return dict(zip(nodes, row, strict=True))
    return None
