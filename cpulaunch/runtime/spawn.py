"""Become a worker, in this process or in a child."""

import errno
import os
import signal
from collections.abc import Callable, Mapping
from typing import NoReturn

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError, NotExecutableError, NotFoundError
from cpulaunch.host import executables
from cpulaunch.runtime import signals
from cpulaunch.runtime.console import Console
from cpulaunch.runtime.recipe import Job, Recipe


def become(recipe: Recipe, job: Job, inherited: signals.Inherited) -> NoReturn:
    """Replace this process with the worker."""
    environ = job.changes.apply(recipe.inherited)
    if recipe.settings.listen:
        environ["LISTEN_PID"] = str(os.getpid())
        environ.pop("LISTEN_FDNAMES", None)
    backend, fenced = recipe.binding.backend, recipe.settings.confine == "fence"
    # Behind the fence the backend's own call does nothing, so the mask must be in place first.
    if backend == "syscall" or (fenced and backend != "none"):
        _pin(job.worker.cpus)
    if fenced:
        from cpulaunch.runtime import fence

        fence.install()
    program = executables.which(job.argv[0], environ) or executables.require(job.argv[0], environ)
    inherited.restore_for_exec()
    try:
        os.execve(program, job.argv, environ)
    except OSError as error:
        kind = NotFoundError if error.errno == errno.ENOENT else NotExecutableError
        raise kind(f"cannot run {job.argv[0]!r}: {error.strerror}", "check the file and its arguments") from None


def _pin(cpus: CpuSet) -> None:
    os.sched_setaffinity(0, cpus)
    if (got := CpuSet(os.sched_getaffinity(0))) != cpus:
        raise CpulaunchError(f"asked for CPUs {cpus} and got {got}", "the cpuset has just changed, so launch again")


def spawn(
    recipe: Recipe,
    job: Job,
    inherited: signals.Inherited,
    descriptors: Mapping[int, int],
    own_session: bool,
    set_up: Callable[[], None],
) -> int:
    """Start a worker with `descriptors` (target to source) in place. One that cannot exec says why, and exits."""
    from cpulaunch.runtime import libc

    launcher = os.getpid()
    if pid := os.fork():
        return pid
    status = CpulaunchError.exit_code
    try:
        if own_session:
            os.setsid()
        libc.die_with_parent(signal.SIGKILL)
        if os.getppid() == launcher:
            for target, source in descriptors.items():
                os.dup2(source, target)
            set_up()
            become(recipe, job, inherited)
    except Exception as error:
        Console().error(str(error))
        status = error.exit_code if isinstance(error, CpulaunchError) else status
    finally:
        os._exit(status)
