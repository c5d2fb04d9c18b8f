"""See what an import has left in this process that workers could not share."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from .forking import wait_for

_SHAREABLE_FILES = "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"


def _other_threads() -> bool:
    """Tell whether other threads run, apart from those of jemalloc and numexpr, which both cope with a fork."""
    count = 0
    for thread in set(os.listdir("/proc/self/task")) - {os.readlink("/proc/self")}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            count += name.read().strip() != "jemalloc_bg_thd"
    pool = getattr(sys.modules.get("numexpr"), "nthreads", 1)
    return count > (pool if pool > 1 else 0)


def has_lasting_threads() -> bool:
    """Tell whether threads remain after a trial fork. A fork-safe library, such as OpenBLAS, ends its own first."""
    if not _other_threads():
        return False
    child = os.fork()
    if not child:
        os._exit(0)
    wait_for(child)
    for _ in range(20):  # A thread that has been joined is listed for a moment longer.
        if not _other_threads():
            return False
        time.sleep(0.01)
    return True


def open_files() -> set[tuple[str, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is gone.
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


def unshareable(files_before: set[tuple[str, str]], our_descriptors: set[int]) -> str | None:
    if has_lasting_threads():
        return "starts threads, which would not survive a fork"
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "starts a process"
    for number, target in open_files() - files_before:
        if target not in _SHAREABLE_FILES and int(number) not in our_descriptors:
            return f"keeps {target} open, which workers would have to share"
    return None
