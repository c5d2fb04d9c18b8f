"""Run a prepared launch: in place of this process where that is enough, and otherwise under a supervisor."""

import os
import shlex
from functools import partial
from typing import TYPE_CHECKING

from cpulaunch.console import Console
from cpulaunch.host import executables
from cpulaunch.jobs.job import Prepared
from cpulaunch.jobs.settings import Logging, MapFiles
from cpulaunch.jobs.spawn import exec_in_place
from cpulaunch.linux import claims, fence
from cpulaunch.linux.signals import CallerSignals

if TYPE_CHECKING:
    from cpulaunch.supervisor.feeder import MakeFeeder
    from cpulaunch.supervisor.supervisor import Outcome


def launch(prepared: Prepared, caller: CallerSignals) -> "Outcome":
    """Start the workers, and return once they have ended. After an exec in place it does not return."""
    settings, jobs = prepared.settings, list(prepared.started.values())
    for program, job in {job.command[0]: job for job in jobs}.items():
        executables.require(program, job.environ)
    if jobs[0].fenced:
        fence.require()
    if len(jobs) == 1 and not (settings.needs_supervisor or prepared.mirrors or os.getpid() == 1):
        _announce(prepared, Console(settings.logging.quiet, settings.logging.log_format))
        claims.keep_through_exec()
        exec_in_place(jobs[0], caller, jobs[0].environ)
    # The supervisor brings all of `serving` with it, and a single worker that replaces the launcher needs neither.
    from cpulaunch.supervisor.supervisor import Supervisor

    make_feeder = _open_map(settings.map, settings.logging, caller) if settings.map else None
    supervisor = Supervisor(prepared, caller, make_feeder)
    _announce(prepared, supervisor.console)
    return supervisor.run()


def _open_map(wanted: MapFiles, logging: Logging, caller: CallerSignals) -> "MakeFeeder":
    from cpulaunch.mapping.job import MapJob
    from cpulaunch.mapping.opening import open_files

    with caller.interruptible():  # A pipe can take any time to open, and --resume reads all that is done.
        return partial(MapJob, open_files(wanted), logging)


def _announce(prepared: Prepared, console: Console) -> None:
    console.notes(prepared.notes)
    if prepared.settings.serving.listen:
        console.say(f"listening on {prepared.settings.serving.listen}", "listening")
    for job in prepared.started.values():
        console.say(prepared.summary(job), "started", job.rank)
        if prepared.settings.logging.verbose:
            for name, value in job.changes.assign.items():
                console.say(f"  {name}={shlex.quote(value)}", "variable", job.rank)
            console.say(f"  {shlex.join(job.argv)}", "command", job.rank)
