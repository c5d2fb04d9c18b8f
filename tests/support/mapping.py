"""A worker that maps the files named in its arguments, and reports what it got. With STAY set, it then waits.

A file named `broken` makes it fail.
"""

import json
import mmap
import os
import re
import signal
import sys
import zlib
from collections import Counter
from pathlib import Path


def mapped_files(pid="self"):
    """Return the pages on each node, by the path of each mapped file."""
    files = {}
    for path, rest in re.findall(r" file=(\S+)(.*)", Path(f"/proc/{pid}/numa_maps").read_text()):
        pages = {node: int(count) for node, count in re.findall(r" N(\d+)=(\d+)", rest)}
        files.setdefault(path.replace("\\040", " "), Counter()).update(pages)
    return files


def by_safetensors(path):
    from safetensors import safe_open

    file = safe_open(path, "np")
    return file, file.get_tensor("weights")


def by_numpy(path):
    import numpy

    return None, numpy.load(path, mmap_mode="r")


def by_mmap(path):
    with open(path, "rb") as file:
        return None, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


if __name__ == "__main__":
    assert not os.path.exists("broken")
    ways = {".safetensors": by_safetensors, ".npy": by_numpy}
    opened = [ways.get(Path(path).suffix, by_mmap)(path) for path in sys.argv[1:]]
    sums = [zlib.crc32(data) for _, data in opened]
    files = {path: pages for path, pages in mapped_files().items() if not re.search(r"\.so|/bin/|/lib/", path)}
    rank = int(os.environ["CPULAUNCH_WORKER_RANK"])
    os.write(
        1,
        json.dumps({"event": "ready", "rank": rank, "pid": os.getpid(), "sums": sums, "files": files}).encode() + b"\n",
    )
    if "STAY" in os.environ:
        signal.pause()
