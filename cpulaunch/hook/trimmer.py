"""Give freed memory back to the kernel when malloc keeps more than a limit.

glibc itself shrinks only the end of its heap, so one small live block can hold any amount of freed ones below it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from time import thread_time
from typing import Any, Callable, NamedTuple

# Both are from start.py.
start_new_thread: Callable[..., int] = globals()["start_new_thread"]
shared: dict[str, bool] = globals()["shared"]

_PAUSE = 0.25
_LONGEST_PAUSE = 60.0
_PAUSE_PER_CPU_SECOND = 200  # A look walks every free block. This keeps it under 0.5% of a CPU.
# How many looks in a row must find too much. A server under load is about to reuse what it has freed.
_LOOKS_AT_REST, _LOOKS_UNDER_LOAD = 2, 40
_AT_REST = 1 << 20  # The live bytes change by less than this between two looks.
_PR_SET_NAME = 15
_PAGE = os.sysconf("SC_PAGE_SIZE")
_FIELDS = "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"


def _statistics(libc: Any) -> Any:
    """Return mallinfo2, or before glibc 2.33 mallinfo, whose counts wrap at 4 GiB."""
    if hasattr(libc, "mallinfo2"):
        function, count = libc.mallinfo2, ctypes.c_size_t
    else:
        function, count = libc.mallinfo, ctypes.c_uint  # type: ignore[assignment]
    function.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": [(name, count) for name in _FIELDS]})
    return function


class _Heap(NamedTuple):
    live: int
    free: int  # resident or not
    unused: int  # the process's resident bytes that are in no live block


def _look(statistics: Any) -> _Heap:
    heap = statistics()
    live = heap.uordblks + heap.hblkhd
    try:
        with open("/proc/self/statm", "rb") as file:
            resident, of_files = map(int, file.read().split()[1:3])
    except (OSError, ValueError):
        return _Heap(live, heap.fordblks, heap.fordblks)
    return _Heap(live, heap.fordblks, (resident - of_files) * _PAGE - live)


def _watch(libc: Any, statistics: Any, limit: int, heap: _Heap) -> None:
    libc.prctl(_PR_SET_NAME, b"cpulaunch-trim", 0, 0, 0)
    # The floor is resident for other reasons, such as Python's own objects. What rises above it, malloc keeps.
    floor, looks_over, pause = heap.unused, 0, _PAUSE
    while True:
        libc.usleep(int(pause * 1e6))  # gevent replaces time.sleep.
        if shared.get("program calls mallopt"):
            return
        began = thread_time()
        previous, heap = heap, _look(statistics)
        pause = min(max(_PAUSE, (thread_time() - began) * _PAUSE_PER_CPU_SECOND), _LONGEST_PAUSE)
        floor = min(floor, heap.unused)
        looks_over = looks_over + 1 if min(heap.free, heap.unused - floor) > limit else 0
        at_rest = abs(heap.live - previous.live) < _AT_REST
        if looks_over >= (_LOOKS_AT_REST if at_rest else _LOOKS_UNDER_LOAD):
            libc.malloc_trim(ctypes.c_size_t(0))
            looks_over, floor = 0, _look(statistics).unused


def start(libc: Any, limit: int) -> None:
    """Watch this process and its forks, from a thread that `threading` does not list and that nothing waits for."""
    statistics = _statistics(libc)

    def start_thread() -> None:
        # The thread inherits this mask, so it never takes a signal that the program waits for.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            start_new_thread(_watch, (libc, statistics, limit, _look(statistics)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start_in_child() -> None:
        with contextlib.suppress(RuntimeError):  # The limit on threads, or a fork while Python ends.
            start_thread()

    start_thread()
    os.register_at_fork(after_in_child=start_in_child)
