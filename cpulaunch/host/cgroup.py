"""Find a process's cgroups, v1 or v2, and read their cpuset, quota and counters."""

import re
from typing import NamedTuple, TypeVar

from cpulaunch.core.cpuset import CpuSet, IdSet, NodeSet
from cpulaunch.host.sysroot import Sysroot, fields

_Ids = TypeVar("_Ids", bound=IdSet)
_UNIFIED = ""  # how /proc/PID/cgroup names the v2 hierarchy


class Mount(NamedTuple):
    """One mount of a cgroup hierarchy."""

    point: str
    root: str | None  # /proc/mounts does not tell which part of the hierarchy is mounted
    controllers: frozenset[str]


class Throttling(NamedTuple):
    """How often the quota has paused a cgroup."""

    periods: int
    throttled_periods: int
    seconds: float


class _MountEntry(NamedTuple):
    """One line of a mount table, of any file system, with its paths still escaped."""

    point: str
    root: str | None
    file_system: str
    options: str


def read_mounts(root: Sysroot) -> list[Mount]:
    """List the cgroup mounts from mountinfo, or from /proc/mounts where that is all there is."""
    entries = _mountinfo_entries(root) or _proc_mounts_entries(root)
    mounts = []
    for entry in entries:
        if entry.file_system == "cgroup2":
            controllers = [_UNIFIED]
        elif entry.file_system == "cpuset":
            controllers = ["cpuset"]
        elif entry.file_system == "cgroup":
            controllers = [option for option in entry.options.split(",") if option]
        else:
            continue
        subtree = None if entry.root is None else _unescape(entry.root)
        mounts.append(Mount(_unescape(entry.point), subtree, frozenset(controllers)))
    return mounts


def _mountinfo_entries(root: Sysroot) -> list[_MountEntry]:
    entries = []
    for line in root.lines("/proc/self/mountinfo"):
        before_dash, _, after_dash = line.partition(" - ")
        head = before_dash.split(" ")
        tail = after_dash.split(" ")
        if len(head) >= 5 and len(tail) >= 3:
            entries.append(_MountEntry(point=head[4], root=head[3], file_system=tail[0], options=tail[2]))
        else:
            root.blame("/proc/self/mountinfo")
    return entries


def _proc_mounts_entries(root: Sysroot) -> list[_MountEntry]:
    entries = []
    for line in root.lines("/proc/mounts") or root.lines("/proc/self/mounts"):
        words = line.split(" ")
        if len(words) >= 4:
            entries.append(_MountEntry(point=words[1], root=None, file_system=words[2], options=words[3]))
    return entries


def _unescape(path: str) -> str:
    """Decode the kernel's octal escapes, such as 040 after a backslash for a space."""
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _paths_below(mount: Mount, path: list[str]) -> list[list[str]]:
    """List where a cgroup may be under a mount point. If the mount's root is unknown, any tail of its path may be."""
    if mount.root is None:
        return [path[start:] for start in range(len(path) + 1)]
    subtree = _parts(mount.root)
    if path[: len(subtree)] == subtree:
        return [path[len(subtree) :]]
    return []


def _folder_and_ancestors(mount: Mount, below: list[str]) -> list[str]:
    folders = [mount.point.rstrip("/")]
    for part in below:
        folders.append(f"{folders[-1]}/{part}")
    return folders[::-1]


class Cgroups:
    """The cgroups of one process."""

    def __init__(self, root: Sysroot, pid: int | str = "self", mounts: list[Mount] | None = None) -> None:
        self._root = root
        self.mounts = read_mounts(root) if mounts is None else mounts
        self._paths: dict[str, str] = {}
        for line in root.lines(f"/proc/{pid}/cgroup"):
            words = line.split(":", 2)  # the path itself may hold colons
            if len(words) == 3:
                for controller in words[1].split(","):
                    self._paths[controller] = words[2]
            else:
                root.blame(f"/proc/{pid}/cgroup")
        if not self._paths:
            path = root.text(f"/proc/{pid}/cpuset")
            if path:
                self._paths = {"cpuset": path, _UNIFIED: path}

    def folders(self, controller: str) -> list[str]:
        """Return the process's folder for a controller and its visible ancestors, the leaf first."""
        on_v1 = any(controller in mount.controllers for mount in self.mounts)
        hierarchy = controller if on_v1 else _UNIFIED
        if hierarchy not in self._paths:
            return []
        path = _parts(self._paths[hierarchy])
        chains = []
        for mount in self.mounts:
            if hierarchy not in mount.controllers:
                continue
            for below in _paths_below(mount, path):
                if ".." not in below:
                    chains.append(_folder_and_ancestors(mount, below))
        # Prefer a leaf that exists, and then the mount that shows most ancestors.
        return max(chains, key=lambda chain: (self._root.is_folder(chain[0]), len(chain)), default=[])

    def cpus(self) -> tuple[CpuSet, str] | None:
        """Return the effective cpuset and the file that holds it."""
        return self._cpuset_file("cpus", CpuSet)

    def mems(self) -> tuple[NodeSet, str] | None:
        """Return the effective memory nodes and the file that holds them."""
        return self._cpuset_file("mems", NodeSet)

    def _cpuset_file(self, what: str, kind: type[_Ids]) -> tuple[_Ids, str] | None:
        # v2, then v1, then v1 mounted with noprefix. A cgroup without the controller has its parent's.
        names = f"cpuset.{what}.effective", f"cpuset.effective_{what}", f"effective_{what}", f"cpuset.{what}", what
        for folder in self.folders("cpuset"):
            for name in names:
                path = f"{folder}/{name}"
                if ids := self._root.parse(path, kind.parse):
                    return ids, path
        return None

    def isolated(self) -> CpuSet:
        """Return the CPUs of the v2 partition that holds the process, if it is one without load balancing."""
        for folder in self.folders("cpuset"):
            state = self._root.text(f"{folder}/cpuset.cpus.partition")
            if state == "isolated":
                return self._root.parse(f"{folder}/cpuset.cpus.effective", CpuSet.parse) or CpuSet()
            if state == "root":
                break
        return CpuSet()

    def quota(self) -> tuple[float, str] | None:
        """Return the lowest CPU quota over the cgroup and its ancestors, and the file that sets it."""
        quotas = []
        for folder in self.folders("cpu"):
            path = f"{folder}/cpu.max"
            limit = self._root.parse(path, _parse_cpu_max)
            if limit is None:
                path = f"{folder}/cpu.cfs_quota_us"
                limit = self._v1_runtime_and_period(folder)
            runtime, period = limit
            if runtime > 0 and period > 0:
                quotas.append((runtime / period, path))
        return min(quotas, default=None)

    def _v1_runtime_and_period(self, folder: str) -> tuple[int, int]:
        runtime = self._root.parse(f"{folder}/cpu.cfs_quota_us", _microseconds) or 0
        if runtime <= 0:
            return 0, 0
        period = self._root.parse(f"{folder}/cpu.cfs_period_us", _microseconds) or 0
        return runtime, period

    def throttling(self) -> Throttling | None:
        """Read the counters of the cgroup whose quota binds."""
        quota = self.quota()
        if quota is None:
            return None
        _, quota_file = quota
        folder = quota_file.rpartition("/")[0]
        stat = self.counters(f"{folder}/cpu.stat")
        # v2 counts in microseconds, and v1 in nanoseconds under another name.
        seconds = stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
        return Throttling(stat.get("nr_periods", 0), stat.get("nr_throttled", 0), seconds)

    def oom_kills(self) -> int:
        """Count the cgroup's processes that the kernel has killed for memory, or 0 where it does not tell."""
        for folder in self.folders("memory"):
            for name in "memory.events", "memory.oom_control":
                counters = self.counters(f"{folder}/{name}")
                if "oom_kill" in counters:
                    return counters["oom_kill"]
        return 0

    def oom_group(self) -> str | None:
        """Return the file that has the kernel kill the whole cgroup when it kills one process for memory."""
        paths = (f"{folder}/memory.oom.group" for folder in self.folders("memory"))
        return next((path for path in paths if self._root.text(path) == "1"), None)

    def counters(self, path: str) -> dict[str, int]:
        values = fields(self._root.text(path), separator=None)
        return {name: int(value) for name, value in values.items() if value.isdecimal()}


def _microseconds(text: str) -> int:
    if len(text) > 20:
        raise ValueError(text)
    return int(text)


def _parse_cpu_max(text: str) -> tuple[int, int]:
    """Return the runtime and the period. The runtime is -1 where there is no limit."""
    runtime, period = text.split()
    if runtime == "max":
        return -1, _microseconds(period)
    return _microseconds(runtime), _microseconds(period)
