"""Choose whom the kernel kills for memory. Raising a score, and putting it back, needs no privilege."""

import contextlib
from collections.abc import Iterable

_FIRST = "1000"


def _replace(pids: Iterable[int], old: str, new: str) -> None:
    """Change each process's score from `old` to `new`. A score that a program has chosen for itself stays."""
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "r+") as file:
            if file.read().strip() == old:
                file.seek(0)
                file.write(new)


def _inherited() -> str:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj") as file:
        return file.read().strip()
    return _FIRST


def put_first(pids: Iterable[int]) -> None:
    _replace(pids, _inherited(), _FIRST)


def restore(pids: Iterable[int]) -> None:
    _replace(pids, _FIRST, _inherited())
