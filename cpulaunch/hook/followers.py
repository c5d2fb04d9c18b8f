"""Pass a changed OMP_NUM_THREADS on to its followers: the variables that the launcher set to the same count."""

import os

from . import worker


def follow_openmp() -> None:
    """Lower to OpenMP's count each follower that still has the launcher's value.

    None is raised: the program may have set it to that same value, as 1 often is.
    """
    count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if not (count.isascii() and count.isdecimal() and len(count) < 10 and int(count) > 0):
        return
    followers = worker.settings.followers or {}
    lowered = {
        name: count for name, value in followers.items() if os.environ.get(name) == value and int(count) < int(value)
    }
    if lowered:
        os.environ.update(lowered)
        worker.pass_on(worker.settings.replace(followers={**followers, **lowered}))
