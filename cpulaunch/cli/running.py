"""What `scale`, `reload` and `status` have in common: finding a running launch, and showing its workers."""

import os
import signal
import time

from cpulaunch.cli import types
from cpulaunch.cli.base import Option, show
from cpulaunch.cli.drawing import maps
from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Note
from cpulaunch.errors import CpulaunchError, UsageError
from cpulaunch.supervisor import control

# Wait this long for a launch to appear, since a script may start one and scale it on the next line.
_START_TIMEOUT = 1.0


class NoLaunchError(UsageError):
    """There is no supervised launch to ask."""


def pid_option() -> Option:
    return Option("--pid", type=types.PID, help="The launcher's pid, if several are running.")


def find_launch(pid: int | None, timeout: float = _START_TIMEOUT) -> int:
    deadline = time.monotonic() + timeout
    while True:
        found = [one for one in control.launches() if pid in (None, one)]
        if found or time.monotonic() >= deadline:
            break
        time.sleep(0.02)
    if pid is not None and not found and _owner(pid) is None:
        raise NoLaunchError(f"no such process: {pid}", "that launch has ended; `cpulaunch ps` lists those that run")
    if not found:
        missing = "no supervised launch is running" if pid is None else f"process {pid} is not a supervised launch"
        raise NoLaunchError(missing, "a launch of one worker needs --supervise; for a container, use docker exec")
    own = [one for one in found if _owner(one) == os.geteuid()] or found
    if len(own) > 1:
        raise UsageError(f"{len(own)} launches are running: {', '.join(map(str, sorted(own)))}", "choose with --pid")
    return own[0]


def _owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None  # It has ended.


def change(pid: int | None, request: control.Message) -> int:
    """Ask for a change, wait until it is over, and show the workers. Ctrl-C gives it up, and a second stops waiting."""
    launch, token, console, is_interrupted = find_launch(pid), os.urandom(8).hex(), Console(), False

    def give_up(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        control.ask(launch, {"ask": "give-up", "token": token})
        console.say("giving the change up; press Ctrl-C again to exit without waiting")

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, give_up)
    try:
        status = control.ask(launch, request | {"token": token}, progress=console.say)
    except CpulaunchError as error:
        if is_interrupted:
            error.exit_code = 128 + signal.SIGINT
        raise
    if is_interrupted:
        console.say("it was too late to give the change up, since all its new workers served already")
    rows = [
        (str(worker["rank"]), str(worker["pid"] or "ended"), str(CpuSet(worker["cpus"])), str(worker["threads"]))
        for worker in status["workers"]
    ]
    notes = maps.note_lines(Note(**note) for note in status["notes"])
    show("\n".join(maps.table([("worker", "pid", "CPUs", "threads"), *rows]) + notes))
    return 0
