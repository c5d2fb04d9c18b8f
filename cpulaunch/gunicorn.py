"""gunicorn hooks that give each worker its own cores: `gunicorn -c python:cpulaunch.gunicorn -w 4 app:app`."""

from itertools import count
from typing import Any

from cpulaunch.api import pin

__all__ = ["post_fork", "pre_fork"]


def pre_fork(server: Any, worker: Any) -> None:
    """In the master, give the new worker the lowest free rank, which is its predecessor's if it has one."""
    # On a reload the whole new generation starts before the old one stops, and gunicorn then stops the oldest.
    others = sorted(server.WORKERS.values(), key=lambda other: other.age, reverse=True)
    staying = [other for other in others if other.cfg is worker.cfg][: server.num_workers - 1]
    taken = {getattr(other, "cpulaunch_rank", None) for other in staying}
    worker.cpulaunch_rank = next(rank for rank in count() if rank not in taken)
    worker.cpulaunch_count = server.num_workers
    if any(getattr(other, "cpulaunch_count", None) != server.num_workers for other in staying):
        server.log.warning(
            "cpulaunch: the number of workers changed, so their cores overlap; "
            "send HUP to gunicorn to divide the cores again"
        )


def post_fork(server: Any, worker: Any) -> None:
    """In the worker, before it loads the application, take that rank's cores."""
    pinned = pin(worker.cpulaunch_rank, worker.cpulaunch_count)
    server.log.info("cpulaunch: worker %d on CPUs %s, threads: %d", pinned.rank, pinned.cpus, pinned.threads)
