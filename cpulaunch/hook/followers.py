"""Let an OMP_NUM_THREADS that a wrapper or the program sets count, although the launcher set variables that beat it."""

import os

_FOLLOWERS = "CPULAUNCH_WORKER_FOLLOWERS"


def follow_openmp() -> None:
    """Lower to OpenMP's count each follower that still has the launcher's value.

    None is raised: the program may have set it to that same value, as 1 often is.
    """
    count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    planned, _, names = os.environ[_FOLLOWERS].partition(":")
    if not (_is_count(count) and _is_count(planned)) or int(count) >= int(planned):
        return
    untouched = [name for name in names.split(",") if os.environ.get(name) == planned]
    os.environ.update(dict.fromkeys(untouched, count))
    os.environ[_FOLLOWERS] = f"{count}:{','.join(untouched)}"


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0
