"""Replace `{rank}` and its kin in arguments and `--env` values."""

import re

from cpulaunch.core.model import Worker
from cpulaunch.errors import UsageError


def expand(text: str, worker: Worker, count: int, port: int | None) -> str:
    """Fill in the five placeholders. Other braces stay as they are."""
    if port is None and "{port}" in text:
        raise UsageError("{port} has no value", "give --base-port or --listen")
    values = {"rank": worker.rank, "ninstances": count, "threads": worker.threads, "cpus": worker.cpus, "port": port}
    return re.sub(r"\{(rank|ninstances|threads|cpus|port)\}", lambda match: str(values[match[1]]), text)
