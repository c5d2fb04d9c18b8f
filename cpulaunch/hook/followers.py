"""Let an OMP_NUM_THREADS that a wrapper or the program sets count, although the launcher set variables that beat it."""

import os

_FOLLOWERS = "CPULAUNCH_WORKER_FOLLOWERS"
_NUMEXPR_CEILING = "64"


def follow_openmp() -> None:
    """Give OpenMP's count to each follower that still has the launcher's value."""
    count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    planned, _, names = os.environ[_FOLLOWERS].partition(":")
    if count == planned or not _is_count(count):
        return
    untouched = [name for name in names.split(",") if os.environ.get(name) == planned]
    ceiling = os.environ.get("NUMEXPR_MAX_THREADS") or _NUMEXPR_CEILING
    if _is_count(ceiling) and int(count) > int(ceiling):
        untouched = [name for name in untouched if name != "NUMEXPR_NUM_THREADS"]
    os.environ.update(dict.fromkeys(untouched, count))
    os.environ[_FOLLOWERS] = f"{count}:{','.join(untouched)}"


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0
