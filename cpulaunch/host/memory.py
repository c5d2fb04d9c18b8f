"""Read how much memory a process may use, and how much of that is taken."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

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


def certain(root: Sysroot, cgroups: Cgroups) -> Memory | None:
    """Return the limit at which the kernel would have to kill: swap is room, and only what cannot be dropped is use.

    `MemAvailable` leaves out what drivers give back when asked, so the machine's use is that of programs and tmpfs.
    """
    sizes = _sizes(root, MEMINFO)
    swap = sizes.get("SwapFree", 0)
    allowed = min([swap, *(_swap_left(root, folder) for folder in cgroups.folders("memory") if swap)])
    limits = [_with_swap(limit, allowed) for limit in of_cgroups(root, cgroups)]
    if sizes.get("MemTotal"):
        used = sum(sizes.get(name, 0) for name in ("AnonPages", "Shmem", "PageTables", "Hugetlb"))
        limits.append(_with_swap(Memory(sizes["MemTotal"], used, 0, MEMINFO), swap))
    return with_least_room(limits)


def _with_swap(memory: Memory, swap: int) -> Memory:
    return memory._replace(limit=memory.limit + swap, source=f"{memory.source}, with swap") if swap else memory


def _swap_left(root: Sysroot, folder: str) -> int:
    def left(limit: str, used: str) -> int:
        most = root.parse(f"{folder}/memory.{limit}", _bytes)
        return _NO_LIMIT if most is None else most - (root.parse(f"{folder}/memory.{used}", _bytes) or 0)

    on_v1 = left("memsw.limit_in_bytes", "memsw.usage_in_bytes")  # These count memory and swap together.
    if on_v1 < _NO_LIMIT // 2:
        return max(0, on_v1 - left("limit_in_bytes", "usage_in_bytes"))
    return max(0, left("swap.max", "swap.current"))


def is_of_cgroup(memory: Memory) -> bool:
    return not memory.source.startswith(MEMINFO)


def named_bytes(folder: str = "/dev/shm") -> int:
    """Return what the files below a folder take. One with no name is left out, since it ends with its process."""
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                total += named_bytes(entry.path) if is_folder else entry.stat(follow_symlinks=False).st_blocks * 512
    return total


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
    available = sizes["MemAvailable"] + _in_zfs_cache(root)
    return Memory(sizes["MemTotal"], max(0, sizes["MemTotal"] - available), mapped, MEMINFO)


def _in_zfs_cache(root: Sysroot) -> int:
    """Return what ZFS's cache would give back, which `MemAvailable` leaves out."""
    rows = [line.split() for line in (root.text("/proc/spl/kstat/zfs/arcstats") or "").splitlines()]
    cache = {row[0]: int(row[2]) for row in rows if len(row) == 3 and row[2].isdecimal() and len(row[2]) < 20}
    return max(0, cache.get("size", 0) - cache.get("c_min", 0))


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

    # v1 does not say how much of the kernel's memory is caches, and only those grow large.
    kernel = root.parse(f"{folder}/memory.kmem.usage_in_bytes", _bytes) or total("slab_reclaimable")
    reclaimable = total("active_file", "inactive_file") + kernel
    return max(0, (charged or 0) - reclaimable), max(0, total("file_mapped", "mapped_file") - total("shmem"))


def _bytes(text: str) -> int:
    return _NO_LIMIT if text == "max" else max(0, min(int(text), _NO_LIMIT))
