"""Exec a worker, in this process or in a child."""

import errno
import os
import resource
import signal
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from cpulaunch.console import Console
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError, NotExecutableError, NotFoundError
from cpulaunch.hook.protocol import LISTEN_FD
from cpulaunch.host import executables
from cpulaunch.jobs.job import Job
from cpulaunch.linux import descriptors, fence, libc
from cpulaunch.linux.signals import CallerSignals


class Start(NamedTuple):
    """The links to the supervisor that one start of a job gets."""

    descriptors: Mapping[int, int]  # from the number that the worker sees to the launcher's
    variables: Mapping[str, str]
    withheld: tuple[str, ...]  # variables that are for the supervisor alone
    own_session: bool
    file_limit: tuple[int, int]
    log_format: str


def exec_in_place(job: Job, caller: CallerSignals, environ: Mapping[str, str]) -> NoReturn:
    """Replace this process with the worker."""
    # Behind the fence the backend's own call does nothing, so the mask must be in place first.
    if job.backend == "syscall" or (job.fenced and job.pinned):
        _pin(job.worker.cpus)
    if job.fenced:
        fence.install()
    program = executables.which(job.argv[0], environ) or executables.require(job.argv[0], environ)
    caller.restore_for_exec()
    try:
        os.execve(program, job.argv, environ)
    except OSError as error:
        kind = NotFoundError if error.errno == errno.ENOENT else NotExecutableError
        raise kind(f"cannot run {job.argv[0]!r}: {error.strerror}", "check the file and its arguments") from None


def _pin(cpus: CpuSet) -> None:
    os.sched_setaffinity(0, cpus)
    if (got := CpuSet(os.sched_getaffinity(0))) != cpus:
        raise CpulaunchError(f"asked for CPUs {cpus} and got {got}", "the cpuset has just changed, so launch again")


def variables_of(job: Job, start: Start, pid: int) -> dict[str, str]:
    variables = {name: value for name, value in job.environ.items() if name not in start.withheld}
    variables.update(start.variables)
    if LISTEN_FD in start.descriptors:
        variables["LISTEN_PID"] = str(pid)
    return variables


def spawn(job: Job, caller: CallerSignals, start: Start) -> int:
    """Start a worker and return its pid. One that cannot exec says why, and exits."""
    launcher = os.getpid()
    if pid := os.fork():
        return pid
    status = CpulaunchError.exit_code
    try:
        if start.own_session:
            os.setsid()
        libc.die_with_parent(signal.SIGKILL)
        if os.getppid() == launcher:
            descriptors.place(start.descriptors)
            resource.setrlimit(resource.RLIMIT_NOFILE, start.file_limit)
            exec_in_place(job, caller, variables_of(job, start, os.getpid()))
    except Exception as error:
        Console(log_format=start.log_format).error(str(error), rank=job.rank)
        if isinstance(error, CpulaunchError):
            status = error.exit_code
    finally:
        os._exit(status)
