"""Become a worker, in this process or in a child."""

import errno
import os
import signal
from collections.abc import Callable, Mapping
from typing import NoReturn

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.errors import CpulaunchError, NotExecutableError, NotFoundError
from cpulaunch.runtime import signals
from cpulaunch.runtime.recipe import Job, Recipe

_ERRORS = {kind.exit_code: kind for kind in (CpulaunchError, NotExecutableError, NotFoundError)}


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
    inherited.restore_for_exec()
    try:
        os.execvpe(job.argv[0], job.argv, environ)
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
    """Start a worker with `descriptors` (target to source) in place, and return its pid once it has exec'd."""
    from cpulaunch.runtime import libc

    launcher = os.getpid()
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as failure:
        try:
            pid = os.fork()
        except OSError:
            os.close(writer)
            raise
        if pid == 0:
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
                code = error.exit_code if isinstance(error, CpulaunchError) else CpulaunchError.exit_code
                os.write(writer, bytes([code]) + os.fsencode(str(error)))
            finally:
                os._exit(CpulaunchError.exit_code)
        os.close(writer)
        if report := failure.read():
            os.waitpid(pid, 0)
            raise _ERRORS[report[0]](os.fsdecode(report[1:]))
    return pid
