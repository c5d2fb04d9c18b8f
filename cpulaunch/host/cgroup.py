"""Find a process's cgroups, v1 or v2, and read their cpuset, quota and counters."""

import re
from collections.abc import Iterator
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


def read_mounts(root: Sysroot) -> list[Mount]:
    """List the cgroup mounts from mountinfo, or from /proc/mounts where that is all there is."""
    rows: list[tuple[str, str | None, str, str]] = []
    for line in (root.text("/proc/self/mountinfo") or "").split("\n"):
        head, _, tail = (part.split(" ") for part in line.partition(" - "))
        if len(head) >= 5 and len(tail) >= 3:
            rows.append((head[4], head[3], tail[0], tail[2]))
        elif line:
            root.blame("/proc/self/mountinfo")
    if not rows:
        for line in (root.text("/proc/mounts") or root.text("/proc/self/mounts") or "").split("\n"):
            if len(words := line.split(" ")) >= 4:
                rows.append((words[1], None, words[2], words[3]))
    mounts = []
    for point, subtree, kind, options in rows:
        if kind in ("cgroup", "cgroup2", "cpuset"):
            controllers = {"cgroup2": [_UNIFIED], "cpuset": ["cpuset"]}.get(kind) or filter(None, options.split(","))
            mounts.append(Mount(_unescape(point), subtree and _unescape(subtree), frozenset(controllers)))
    return mounts


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path) if "\\" in path else path


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


class Cgroups:
    """The cgroups of one process."""

    def __init__(self, root: Sysroot, pid: int | str = "self", mounts: list[Mount] | None = None) -> None:
        self._root = root
        self.mounts = read_mounts(root) if mounts is None else mounts
        self._paths: dict[str, str] = {}
        for line in (root.text(f"/proc/{pid}/cgroup") or "").split("\n"):
            if len(words := line.split(":", 2)) == 3:  # the path itself may hold colons
                self._paths.update(dict.fromkeys(words[1].split(","), words[2]))
            elif line:
                root.blame(f"/proc/{pid}/cgroup")
        if not self._paths and (path := root.text(f"/proc/{pid}/cpuset")):
            self._paths = {"cpuset": path, _UNIFIED: path}

    def folders(self, controller: str) -> list[str]:
        """Return the process's folder for a controller and its visible ancestors, the leaf first."""
        on_v1 = any(controller in mount.controllers for mount in self.mounts)
        hierarchy = controller if on_v1 else _UNIFIED
        if hierarchy not in self._paths:
            return []
        chains = [
            ["/".join([mount.point.rstrip("/"), *below[:depth]]) for depth in range(len(below), -1, -1)]
            for mount in self.mounts
            if hierarchy in mount.controllers
            for below in self._paths_below(mount, _parts(self._paths[hierarchy]))
            if ".." not in below
        ]
        return max(chains, key=lambda chain: (self._root.is_folder(chain[0]), len(chain)), default=[])

    @staticmethod
    def _paths_below(mount: Mount, path: list[str]) -> Iterator[list[str]]:
        if mount.root is None:
            yield from (path[start:] for start in range(len(path) + 1))
        elif path[: len(subtree := _parts(mount.root))] == subtree:
            yield path[len(subtree) :]

    def cpus(self) -> tuple[CpuSet, str] | None:
        """Return the effective cpuset and the file that holds it."""
        return self._cpuset_file("cpus", CpuSet)

    def mems(self) -> tuple[NodeSet, str] | None:
        """Return the effective memory nodes and the file that holds them."""
        return self._cpuset_file("mems", NodeSet)

    def _cpuset_file(self, what: str, kind: type[_Ids]) -> tuple[_Ids, str] | None:
        # v2, then v1, then v1 mounted with noprefix. A cgroup without the controller inherits its parent's.
        names = f"cpuset.{what}.effective", f"cpuset.effective_{what}", f"effective_{what}", f"cpuset.{what}", what
        for path in (f"{folder}/{name}" for folder in self.folders("cpuset") for name in names):
            if ids := self._root.parse(path, kind.parse):
                return ids, path
        return None

    def quota(self) -> tuple[float, str] | None:
        """Return the lowest CPU quota over the cgroup and its ancestors, and the file that sets it."""
        quotas = []
        for folder in self.folders("cpu"):
            path = f"{folder}/cpu.max"
            pair = self._root.parse(path, _parse_cpu_max)
            if pair is None:
                path = f"{folder}/cpu.cfs_quota_us"
                runtime = self._root.parse(path, _microseconds) or 0
                period = self._root.parse(f"{folder}/cpu.cfs_period_us", _microseconds) if runtime > 0 else 0
                pair = runtime, period or 0
            if min(pair) > 0:
                quotas.append((pair[0] / pair[1], path))
        return min(quotas, default=None)

    def throttling(self) -> Throttling | None:
        """Read the counters of the cgroup whose quota binds."""
        if (quota := self.quota()) is None:
            return None
        stat = self._counters(quota[1].rpartition("/")[0] + "/cpu.stat")
        seconds = stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
        return Throttling(stat.get("nr_periods", 0), stat.get("nr_throttled", 0), seconds)

    def oom_kills(self) -> int:
        """Count the cgroup's processes that the kernel has killed for memory, or 0 where it does not tell."""
        for folder in self.folders("memory"):
            for name in "memory.events", "memory.oom_control":
                if "oom_kill" in (counters := self._counters(f"{folder}/{name}")):
                    return counters["oom_kill"]
        return 0

    def _counters(self, path: str) -> dict[str, int]:
        return {name: int(value) for name, value in fields(self._root.text(path), None).items() if value.isdecimal()}


def _microseconds(text: str) -> int:
    if len(text) > 20:
        raise ValueError(text)
    return int(text)


def _parse_cpu_max(text: str) -> tuple[int, int]:
    runtime, period = text.split() if " " in text else (text, "100000")
    return -1 if runtime == "max" else _microseconds(runtime), _microseconds(period)
