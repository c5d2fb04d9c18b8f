"""Have glibc keep the blocks that torch frees, up to a limit for the whole process.

By default glibc hands large freed blocks back to the kernel, and a model faults them in again on every request.
The limit is on the end of the heap. Holes between live blocks would take a thread of our own to give back, and that
breaks programs that fork. docs/performance.md has the measurements behind these values.
"""

from __future__ import annotations

import os

from .worker import warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT_BLOCK = 32 << 20  # glibc accepts no more
_KEPT = 224 << 20  # leaves room under the promised 256 MiB
# An arena is a heap that glibc opens for a thread. Each but the first can end in this much that nothing gives back.
_ARENA_TAIL = 64 << 20
_MOST_EXTRA_ARENAS = 2

_mallopt_is_used = False  # by the program, or by us


def _notice_mallopt(ctypes: Any) -> None:
    """glibc cannot be asked whether it has been tuned, so note when the program reaches for the means."""
    original = ctypes.CDLL.__getitem__

    def look_up(self: Any, name: Any) -> Any:
        global _mallopt_is_used
        _mallopt_is_used |= name == "mallopt"
        return original(self, name)

    ctypes.CDLL.__getitem__ = look_up


def _is_tuned_already() -> bool:
    if _mallopt_is_used or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", ""):
        return True
    return any(name.startswith("MALLOC_") and value for name, value in os.environ.items())


def _glibc(ctypes: Any) -> Any:
    """Return glibc, or None if this process takes its malloc from elsewhere."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "gnu_get_libc_version"):
        return None
    libc = ctypes.CDLL("libc.so.6")
    used, own = (ctypes.cast(library.malloc, ctypes.c_void_p).value for library in (process, libc))
    return libc if used == own else None


def _count_arenas(ctypes: Any, libc: Any) -> int:
    text, size = ctypes.c_char_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    if not stream:
        raise MemoryError
    libc.malloc_info(0, stream)
    libc.fclose(stream)
    count: int = text.value.count(b"<heap nr=")
    libc.free(text)
    return count


def _tune(_torch: Any) -> None:
    global _mallopt_is_used
    import ctypes

    libc = _glibc(ctypes)
    if libc is None or _is_tuned_already():
        return
    extra_arenas = _count_arenas(ctypes, libc) - 1
    if extra_arenas > _MOST_EXTRA_ARENAS:
        remedy = "import torch first, or pass --memory-allocator default"
        warn(f"malloc is not tuned for torch, because {extra_arenas} threads ran before its import; {remedy}")
        return
    kept = _KEPT - extra_arenas * _ARENA_TAIL
    mallopt = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(("mallopt", libc))
    # The trim threshold holds for each arena, so all later threads share those that exist.
    mallopt(_M_ARENA_MAX, 1)
    mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    mallopt(_M_TRIM_THRESHOLD, kept)
    _mallopt_is_used = True


PATCHES = {"ctypes": _notice_mallopt, "torch": _tune}
