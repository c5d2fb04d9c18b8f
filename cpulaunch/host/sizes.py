"""How much memory a group of processes holds."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cpulaunch.host import processes


class Resident(NamedTuple):
    """The resident memory of some processes, which is cheap to read. A page that several share counts in each."""

    unreclaimable: int
    files: int
    highest: int  # of both together


def _sizes(pid: int, name: str) -> Counter[bytes]:
    lines = re.findall(rb"^(\w+):\s+(\d+) kB", processes.read(pid, name), re.MULTILINE)
    return Counter({field: int(size) << 10 for field, size in lines})


def _unreclaimable(status: Counter[bytes]) -> int:
    """Return the memory that the kernel cannot drop. Shared memory is left out, as it exists once for all workers."""
    return status[b"RssAnon"] + status[b"VmPTE"]


def resident(pids: Iterable[int]) -> Resident:
    total = sum((_sizes(pid, "status") for pid in pids), Counter[bytes]())
    return Resident(_unreclaimable(total), total[b"RssFile"] + total[b"RssShmem"], total[b"VmHWM"])


def proportional(pids: Iterable[int]) -> int:
    """Return the PSS, which divides each shared page among its users. It walks the page tables, so ask rarely."""
    return sum(_sizes(pid, "smaps_rollup")[b"Pss"] or processes.resident_bytes(pid) for pid in pids)


def own(pids: Iterable[int], is_forked: bool) -> int:
    """Return what would be freed if the processes ended: no page cache, and nothing of a template. As slow as PSS."""
    total = 0
    for pid in pids:
        status, pages = _sizes(pid, "status"), _sizes(pid, "smaps_rollup")
        held = pages[b"Private_Dirty"] if is_forked else pages[b"Pss_Anon"]
        total += min(held + status[b"VmPTE"], _unreclaimable(status)) if held else _unreclaimable(status)
    return total
