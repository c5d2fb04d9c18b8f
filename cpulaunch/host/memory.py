"""Read how much memory a process may use, and how much of that is taken."""

from collections.abc import Iterable, Iterator

from cpulaunch.core.model import Memory
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.numa import NODE_FOLDER
from cpulaunch.host.sysroot import Sysroot, fields

MEMINFO = "/proc/meminfo"

_LIMIT_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"
_NO_LIMIT = 1 << 60  # v1 writes "max" as a number above this


def tightest(root: Sysroot, cgroups: Cgroups) -> Memory | None:
    """Return the limit that has the least room left, which may be the machine's own."""
    return with_least_room([*of_cgroups(root, cgroups), of_machine(root)])


def with_least_room(limits: Iterable[Memory | None]) -> Memory | None:
    return min(filter(None, limits), key=lambda memory: memory.free, default=None)


def _sizes(root: Sysroot, path: str) -> dict[str, int]:
    words = {name.rpartition(" ")[2]: value.split()[:1] for name, value in fields(root.text(path)).items()}
    return {name: int(word) << 10 for name in words for word in words[name] if word.isdecimal() and len(word) < 20}


def of_node(root: Sysroot, node: int) -> Memory | None:
    path = f"{NODE_FOLDER}/node{node}/meminfo"
    sizes = _sizes(root, path)
    free = sum(sizes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable"))
    return Memory(sizes["MemTotal"], sizes["MemTotal"] - free, 0, path) if sizes.get("MemTotal") else None


def of_machine(root: Sysroot) -> Memory | None:
    sizes = _sizes(root, MEMINFO)
    if not sizes.get("MemTotal") or "MemAvailable" not in sizes:
        return None
    mapped = max(0, sizes.get("Mapped", 0) - sizes.get("Shmem", 0))
    return Memory(sizes["MemTotal"], max(0, sizes["MemTotal"] - sizes["MemAvailable"]), mapped, MEMINFO)


def of_cgroups(root: Sysroot, cgroups: Cgroups) -> Iterator[Memory]:
    """Yield the limit of the cgroup, and of each visible ancestor that has one."""
    folders = cgroups.folders("memory")
    for folder in folders:
        found = {path: root.parse(path, _bytes) for path in (f"{folder}/{name}" for name in _LIMIT_FILES)}
        if folder == folders[-1] and found[f"{folder}/memory.limit_in_bytes"]:  # v1 tells of hidden ancestors too.
            found[f"{folder}/memory.stat"] = cgroups.counters(f"{folder}/memory.stat").get("hierarchical_memory_limit")
        if limits := {path: limit for path, limit in found.items() if limit and limit < _NO_LIMIT}:
            source = min(limits, key=limits.__getitem__)
            yield Memory(limits[source], *_used_and_mapped(root, cgroups, folder), source)


def _used_and_mapped(root: Sysroot, cgroups: Cgroups, folder: str) -> tuple[int, int]:
    charged = root.parse(f"{folder}/memory.current", _bytes) or root.parse(f"{folder}/memory.usage_in_bytes", _bytes)
    stat = cgroups.counters(f"{folder}/memory.stat")

    def total(*names: str) -> int:
        """Add up these counters. In v1, use their `total_` forms, which include the cgroups below."""
        return sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)

    reclaimable = total("active_file", "inactive_file", "slab_reclaimable")
    return max(0, (charged or 0) - reclaimable), max(0, total("file_mapped", "mapped_file") - total("shmem"))


def _bytes(text: str) -> int:
    return _NO_LIMIT if text == "max" else max(0, min(int(text), _NO_LIMIT))
