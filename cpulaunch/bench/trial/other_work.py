"""Measure the load from other programs, between trials."""

import os
import time
from pathlib import Path

import psutil

_SAMPLES, _PAUSE = 3, 0.005


def runnable() -> float:
    """Count the other runnable tasks for this process's CPUs. The load average would still hold the last trial."""
    cpus = os.sched_getaffinity(0)
    counts = []
    for _ in range(_SAMPLES):
        time.sleep(_PAUSE)
        counts.append(int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1)
    everywhere = max(0, min(counts))
    if everywhere <= len(cpus):
        return everywhere
    # They may be in other containers, of which only the total shows, or crowd on just these CPUs.
    seen = (one.info for one in psutil.process_iter(["status", "cpu_num"]) if one.pid != os.getpid())
    here = sum(one["status"] == psutil.STATUS_RUNNING and one["cpu_num"] in cpus for one in seen)
    return max(here, everywhere * len(cpus) / (os.cpu_count() or 1))
