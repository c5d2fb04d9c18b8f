"""`cpulaunch scale`."""

import os
import time

import click

from cpulaunch.cli import maps, types
from cpulaunch.cli.base import Command, Option, Values, show
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import MAX_WORKERS, Note
from cpulaunch.errors import UsageError
from cpulaunch.supervisor import control

# A script may start a launch and scale it on the next line.
_PATIENCE = 0.5


def run(values: Values) -> int:
    """Change the number of workers of a running launch, and wait until that is done.

    A worker whose CPUs and threads stay the same is left alone. The others restart one after another.
    """
    status = control.ask(_launch(values["pid"]), {"scale": values["count"]})
    rows = [
        (str(worker["rank"]), str(worker["pid"] or "ended"), str(CpuSet(worker["cpus"])), str(worker["threads"]))
        for worker in status["workers"]
    ]
    notes = maps.note_lines(Note(**note) for note in status["notes"])
    show("\n".join(maps.table([("worker", "pid", "CPUs", "threads"), *rows]) + notes))
    return 0


def _launch(pid: int | None) -> int:
    deadline = time.monotonic() + _PATIENCE
    while True:
        found = [one for one in control.launches() if pid in (None, one)]
        if found or time.monotonic() >= deadline:
            break
        time.sleep(0.02)
    if not found:
        missing = "no supervised launch is running" if pid is None else f"process {pid} is not a supervised launch"
        raise UsageError(missing, "a launch of one worker needs --supervise; for a container, use docker exec")
    own = [one for one in found if _owner(one) == os.geteuid()] or found
    if len(own) > 1:
        raise UsageError(f"{len(own)} launches are running: {', '.join(map(str, sorted(own)))}", "choose with --pid")
    return own[0]


def _owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


command = Command(
    "scale",
    run,
    [
        Option("--pid", type=types.PID, help="The launcher's pid, if several are running."),
        click.Argument(["count"], type=types.Whole("n", 1, MAX_WORKERS), metavar="N"),
    ],
)
