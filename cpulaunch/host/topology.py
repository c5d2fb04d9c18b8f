"""Group the online CPUs into cores, packages, L3 caches and kinds."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host.sysroot import Sysroot, fields

CPU_FOLDER = "/sys/devices/system/cpu"
CORE_FILES = "thread_siblings_list", "core_cpus_list", "thread_siblings", "core_cpus"
PACKAGE_FILES = "package_cpus_list", "core_siblings_list", "package_cpus", "core_siblings"
SPEED_FILES = "cpu_capacity", "cpufreq/cpuinfo_max_freq"
ATOM_CPUS = "/sys/devices/cpu_atom/cpus"
ISOLATED_CPUS = f"{CPU_FOLDER}/isolated"

# Binning and boost make cores of one kind differ by a few percent; a step this large is another kind.
_NEW_KIND_BELOW = 0.87
# The slowest kind is always an efficiency kind. Of three or more, so is any this far behind the fastest.
_EFFICIENT_BELOW = 0.6


class Topology:
    """Reads how the CPUs are grouped. It reads a file once a group, so the work is linear in the number of CPUs."""

    def __init__(self, root: Sysroot) -> None:
        self._root = root

    @cached_property
    def _cpuinfo(self) -> dict[int, dict[str, str]]:
        by_cpu = {}
        for block in cpuinfo_blocks(self._root):
            number = block.get("processor", "")
            if number.isascii() and number.isdecimal():
                (cpu,) = CpuSet.parse(number)  # Unlike int(), this holds the id to the limit.
                by_cpu[cpu] = block
        return by_cpu

    def online(self) -> CpuSet:
        """Return the online CPUs, or none if nothing tells."""
        listed = self._root.parse(f"{CPU_FOLDER}/online", CpuSet.parse)
        return listed or self.online_by_folder() or CpuSet(self._cpuinfo)

    def online_by_folder(self) -> CpuSet:
        present = self._root.numbered(CPU_FOLDER, "cpu")
        return CpuSet(cpu for cpu in present if self._root.text(f"{CPU_FOLDER}/cpu{cpu}/online") != "0")

    def isolated(self) -> CpuSet:
        """Return the CPUs that `isolcpus=` took out of load balancing."""
        # Some kernels print an empty set as "(null)".
        return self._root.parse(ISOLATED_CPUS, lambda text: CpuSet.parse(text.removeprefix("(null)"))) or CpuSet()

    def cores(self, online: CpuSet) -> tuple[tuple[CpuSet, ...], bool]:
        """Return the cores, and whether any source described them."""
        found = self._sysfs_groups(online, lambda cpu: _topology_paths(cpu, CORE_FILES))
        found += self._cpuinfo_groups(online, found, "physical id", "core id")
        return _completed(online, found), bool(found)

    def packages(self, online: CpuSet) -> tuple[CpuSet, ...] | None:
        found = self._sysfs_groups(online, lambda cpu: _topology_paths(cpu, PACKAGE_FILES))
        found += self._cpuinfo_groups(online, found, "physical id")
        return _completed(online, found) if found else None

    def l3(self, online: CpuSet) -> tuple[CpuSet, ...] | None:
        found = self._sysfs_groups(online, self._l3_paths)
        if not found:
            return None
        if rest := _ungrouped(online, found):
            found.append(rest)
        return tuple(sorted(found, key=min))

    def _l3_paths(self, cpu: int) -> list[str]:
        folder = f"{CPU_FOLDER}/cpu{cpu}/cache"
        for index in reversed(self._root.numbered(folder, "index")):
            cache = f"{folder}/index{index}"
            if self._root.text(f"{cache}/level") == "3" and self._root.text(f"{cache}/type") != "Instruction":
                return [f"{cache}/shared_cpu_list", f"{cache}/shared_cpu_map"]
        return []

    def _sysfs_groups(self, online: CpuSet, paths_of: Callable[[int], list[str]]) -> list[CpuSet]:
        groups = []
        left = set(online)
        for cpu in online:
            if cpu not in left:
                continue
            for path in paths_of(cpu):
                members = self._root.cpus(path)
                if members and cpu in members:
                    groups.append(members & left)
                    left -= members
                    break
                if members:
                    self._root.blame(path, "does not list its own CPU")
        return groups

    def _cpuinfo_groups(self, online: CpuSet, known: list[CpuSet], *keys: str) -> list[CpuSet]:
        rest = _ungrouped(online, known)
        # lxcfs renumbers the processors from 0, and then its entries describe other CPUs.
        if not rest or not online <= self._cpuinfo.keys():
            return []
        members = defaultdict(list)
        for cpu in rest:
            block = self._cpuinfo[cpu]
            if keys[-1] in block:  # The earlier keys only tell equal values of the last apart.
                group = tuple(block.get(key) for key in keys)
                members[group].append(cpu)
        return [CpuSet(cpus) for cpus in members.values()]

    def kinds(self, online: CpuSet, cores: tuple[CpuSet, ...]) -> tuple[tuple[CpuSet, ...] | None, CpuSet]:
        """Return the kinds of core, fastest first, and the CPUs of the efficiency kinds."""
        listed = self._root.parse(ATOM_CPUS, CpuSet.parse) or CpuSet()
        atoms = listed & online
        if atoms and atoms != online:
            # Some chips have low-power cores too, which the list does not tell from the other efficiency cores.
            slower = self._kinds_by_first_source(tuple(core for core in cores if core <= atoms))
            return (online - atoms, *(slower.values() or [atoms])), atoms
        kinds = self._kinds_by_first_source(cores)
        if not kinds:
            return None, CpuSet()
        # AMD's compact cores do the same work in a cycle as its others. Only their top frequency is lower.
        if any(block.get("vendor_id") == "AuthenticAMD" for block in self._cpuinfo.values()):
            return tuple(kinds.values()), CpuSet()
        return tuple(kinds.values()), _efficiency_cpus(kinds)

    def _kinds_by_first_source(self, cores: tuple[CpuSet, ...]) -> dict[int, CpuSet]:
        """Return the kinds by the first file that tells several apart, or none."""
        for name in SPEED_FILES:
            kinds = _kinds_by_speed(self._speeds(cores, name))
            if len(kinds) > 1:
                return kinds
        return {}

    def _speeds(self, cores: tuple[CpuSet, ...], name: str) -> dict[int, int]:
        speeds: dict[int, int] = {}
        for core in cores:
            speed = self._root.parse(f"{CPU_FOLDER}/cpu{min(core)}/{name}", int)
            if speed is None or not 0 < speed < 1 << 63:
                return {}
            for cpu in core:
                speeds[cpu] = speed
        return speeds


def cpuinfo_blocks(root: Sysroot) -> list[dict[str, str]]:
    """Return the fields of each paragraph of /proc/cpuinfo. Most describe one CPU."""
    text = root.text("/proc/cpuinfo") or ""
    return [fields(block) for block in text.split("\n\n")]


def _topology_paths(cpu: int, names: Iterable[str]) -> list[str]:
    return [f"{CPU_FOLDER}/cpu{cpu}/topology/{name}" for name in names]


def _ungrouped(online: CpuSet, groups: list[CpuSet]) -> CpuSet:
    return online - {cpu for group in groups for cpu in group}


def _completed(online: CpuSet, groups: list[CpuSet]) -> tuple[CpuSet, ...]:
    """Return the groups in order, with one of its own for each CPU that is in none."""
    singles = [CpuSet({cpu}) for cpu in _ungrouped(online, groups)]
    return tuple(sorted(groups + singles, key=min))


def _kinds_by_speed(speeds: dict[int, int]) -> dict[int, CpuSet]:
    """Group CPUs of like speed under their top speed, fastest first."""
    kinds: dict[int, list[int]] = {}
    top = previous = 0
    for cpu in sorted(speeds, key=lambda cpu: speeds[cpu], reverse=True):
        if not kinds or speeds[cpu] < previous * _NEW_KIND_BELOW:
            top = speeds[cpu]
            kinds[top] = []
        kinds[top].append(cpu)
        previous = speeds[cpu]
    return {speed: CpuSet(cpus) for speed, cpus in kinds.items()}


def _efficiency_cpus(kinds: dict[int, CpuSet]) -> CpuSet:
    efficiency = CpuSet()
    for speed, cpus in kinds.items():
        if speed == min(kinds) or speed < max(kinds) * _EFFICIENT_BELOW:
            efficiency |= cpus
    return efficiency
