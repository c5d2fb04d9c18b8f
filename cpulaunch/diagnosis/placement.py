"""Read on which NUMA nodes a process's pages lie."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cpulaunch.core.model import LARGE_FILE
from cpulaunch.host import processes

_NOTABLE_PART = 0.1


class Placement(NamedTuple):
    by_node: dict[int, int]
    remote: int
    remote_files: dict[str, int]  # the data files with much on other nodes, and how much: the largest first


def read(pids: Iterable[int], own_nodes: Collection[int]) -> Placement:
    """Return how much of the processes' memory is on each node. It is slow, since the kernel walks the page tables."""
    by_node: Counter[int] = Counter()
    files: Counter[str] = Counter()
    for pid in pids:
        paths = _data_files(pid)
        mapped: Counter[str] = Counter()
        remote: Counter[str] = Counter()
        for line in processes.read(pid, "numa_maps").splitlines():
            if page_size := re.search(rb" kernelpagesize_kB=(\d+)$", line):
                path = paths.get(int(line.split()[0], 16), "")
                for node, pages in re.findall(rb" N(\d+)=(\d+)", line):
                    size = int(pages) * int(page_size[1]) * 1024
                    by_node[int(node)] += size
                    mapped[path] += size
                    remote[path] += 0 if int(node) in own_nodes else size
        for path in remote.keys() - {""}:
            if remote[path] >= max(LARGE_FILE, _NOTABLE_PART * mapped[path]):
                files[path] = max(files[path], remote[path])
    elsewhere = sum(size for node, size in by_node.items() if node not in own_nodes)
    return Placement(dict(sorted(by_node.items())), elsewhere, dict(files.most_common()))


def is_our_copy(path: str) -> bool:
    """Return whether the file is a copy that --mirror or --preload has made for one node."""
    return bool(re.search(r"/cpulaunch/(mirror/|weights-)node\d+/", path))


def path_to_mirror(path: str) -> str:
    """Return the path to give to --mirror. In Hugging Face's cache, where blobs change names, it is the folder."""
    return re.sub(r"/blobs/[^/]+$", "", path)


def _data_files(pid: int) -> dict[int, str]:
    """Map addresses to the mapped files that --mirror could copy: not code, and not shared writable memory."""
    paths, others = {}, set()
    for line in os.fsdecode(processes.read(pid, "maps")).split("\n"):
        if match := re.fullmatch(r"(\w+)-\w+ (\S+) \S+ \S+ \S+ +(/.*)", line):
            start, rights, path = match.groups()
            paths[int(start, 16)] = path
            if "x" in rights or rights == "rw-s" or path.endswith(" (deleted)"):
                others.add(path)
    return {start: path for start, path in paths.items() if path not in others}
