"""Put the topology, the cgroups and the inherited affinity together into a Machine."""

import os
from collections.abc import Mapping
from typing import TypeVar

from cpulaunch.core.cpuset import CpuSet, IdSet, NodeSet
from cpulaunch.core.model import Limit, Machine, Note, mebibytes
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.host import memory, numa
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot, fields
from cpulaunch.host.topology import Topology

STATUS = "/proc/self/status"
HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"

_Ids = TypeVar("_Ids", bound=IdSet)


def read_machine(root: Sysroot | None = None) -> Machine:
    """Describe the machine under `root`, by default the one this process runs on."""
    root = root or Sysroot()
    topology = Topology(root)
    cgroups = Cgroups(root)
    affinity = read_affinity(root)
    cpuset, cpuset_file = cgroups.cpus() or (None, "")
    quota, quota_file = cgroups.quota() or (None, "")
    limits: list[Limit] = []
    notes: list[Note] = []

    if cpuset and affinity and cpuset.isdisjoint(affinity):
        message = f"{cpuset_file} lists CPUs {cpuset}, but the affinity is {affinity}, so cpulaunch uses the affinity"
        notes.append(Note("cpuset-contradicted", message, "check which cgroup file system is mounted there"))
        cpuset = None
    granted = cpuset or affinity
    if cpuset and affinity:
        granted = cpuset & affinity

    online = _real_online(root, topology, granted)
    allowed = online & granted if granted else online
    in_cpuset = online & cpuset if cpuset else online
    if in_cpuset != online:
        limits.append(Limit("cpuset", str(cpuset), cpuset_file))
    if allowed != in_cpuset:
        limits.append(Limit("affinity", str(allowed), "inherited from the parent process"))
    if quota is not None:
        limits.append(Limit("quota", f"{quota:g}", quota_file))
    cgroup_memory = list(memory.of_cgroups(root, cgroups))
    if lowest := min(cgroup_memory, default=None):
        limits.append(Limit("memory", mebibytes(lowest.limit), lowest.source))

    cores, described = topology.cores(online)
    if not described and len(online) > 1:
        message = "neither sysfs nor /proc/cpuinfo describes the cores, so each CPU counts as one"
        notes.append(Note("cores-unknown", message, "if some are SMT siblings, pick one of each with --core-list"))
    kinds, efficiency = topology.kinds(online, cores)
    nodes = numa.read_nodes(root, online)
    memory_nodes = None
    if nodes:
        memory_nodes, memory_limits = _usable_memory(root, cgroups, nodes)
        limits += memory_limits
    cpu = fields(root.first_paragraph("/proc/cpuinfo"))
    return Machine(
        online=online,
        allowed=allowed,
        cores=cores,
        packages=topology.packages(online),
        nodes=nodes,
        memory_nodes=memory_nodes,
        l3=topology.l3(online),
        kinds=kinds,
        efficiency=efficiency,
        quota=quota,
        nearest_memory=numa.nearest_memory(root, nodes, memory_nodes) if nodes and memory_nodes else None,
        isolated=online & (topology.isolated() | cgroups.isolated()),
        distances=numa.read_distances(root, nodes) if nodes else None,
        memory=memory.with_least_room([*cgroup_memory, memory.of_machine(root)]),
        vendor=cpu.get("vendor_id", ""),
        flags=frozenset(cpu.get("flags", cpu.get("Features", "")).split()),
        huge_pages=(root.text(HUGE_PAGES) or "").partition("[")[2].partition("]")[0],
        limits=tuple(limits),
        notes=(*root.notes(), *notes),
    )


def read_affinity(root: Sysroot) -> CpuSet | None:
    """Return the inherited affinity, or None if nothing tells."""
    if root.live:
        try:
            return CpuSet(os.sched_getaffinity(0))
        except OSError:
            pass  # A sandbox may refuse the call and still show the file.
    return _status_ids(root, "Cpus_allowed", CpuSet)


def _status_ids(root: Sysroot, name: str, kind: type[_Ids]) -> _Ids | None:
    def pick(text: str) -> _Ids | None:
        status = fields(text)
        if f"{name}_list" in status:
            return kind.parse(status[f"{name}_list"])
        if name in status:
            return kind.parse_mask(status[name])
        return None

    return root.parse(STATUS, pick) or None


def _real_online(root: Sysroot, topology: Topology, granted: CpuSet | None) -> CpuSet:
    """Return the CPUs that are really online, even under lxcfs, which renumbers a container's CPUs from 0."""
    online = topology.online()
    if granted and not granted <= online:
        renumbered = len(online) == len(granted) and online == CpuSet(range(len(online)))
        # The live kernel grants only CPUs that are online. A dump's mask may name absent ones.
        if root.live or renumbered or online.isdisjoint(granted):
            return topology.online_by_folder() | granted
    if online:
        return online
    if root.live:
        raise CpulaunchError("cannot find any CPU in /sys, /proc or the affinity", "mount /proc and /sys")
    raise UsageError("--sysroot describes no CPU", "name the folder that holds the dump's proc/ and sys/")


def _usable_memory(root: Sysroot, cgroups: Cgroups, nodes: Mapping[int, CpuSet]) -> tuple[NodeSet, list[Limit]]:
    """Return the nodes whose memory may be used, and what narrowed them. A source that leaves none is ignored."""
    usable = numa.nodes_with_memory(root, nodes)
    in_status = _status_ids(root, "Mems_allowed", NodeSet)
    sources = []
    if in_cgroup := cgroups.mems():
        sources.append(in_cgroup)
    if in_status:
        sources.append((in_status, STATUS))
    limits = []
    for permitted, file in sources:
        narrowed = usable & permitted
        if narrowed and narrowed != usable:
            usable = narrowed
            limits.append(Limit("memory nodes", str(usable), file))
    return usable, limits
