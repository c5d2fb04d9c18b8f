"""Find this process's part of the machine when another launcher started it."""

import os
from collections.abc import Mapping

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, Note, Request
from cpulaunch.host import processes
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import read_machine
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.jobs.settings import Settings
from cpulaunch.planning import outer_launcher
from cpulaunch.planning.quota import hidden_quota_notes, with_declared_quota


def read_own_part(
    root: Sysroot, request: Request, environ: Mapping[str, str], settings: Settings
) -> tuple[Machine, Request]:
    """Read the machine, and narrow it or the request to what an enclosing launcher leaves to this process."""
    # A declared quota is the whole container's, like a visible one, so it comes before any division.
    machine = with_declared_quota(read_machine(root), request.quota)
    if root.live:
        machine = outer_launcher.within_worker(machine, environ)
    machine = machine._replace(notes=machine.notes + hidden_quota_notes(machine, environ))
    # Whoever passes --rank is dividing the machine already.
    if settings.pinning.no_outer_launcher or request.ranks is not None:
        return machine, request
    known_slurm_task = outer_launcher.SLURM_TERMINAL in environ and _is_task_of_srun()
    rank = outer_launcher.detect(environ, known_slurm_task=known_slurm_task)
    if rank is None:
        return machine, request
    cpuset = Cgroups(root).cpus()
    whole = machine.online & cpuset[0] if cpuset else machine.online
    if root.live:
        whole &= _launcher_affinity(rank.variable) or machine.allowed
    bound = outer_launcher.is_bound(rank, environ, machine, whole)
    if bound and len(machine.allowed) * rank.size > len(whole) > len(machine.allowed):
        message = f"{rank.launcher} bound {rank.size} ranks to overlapping CPUs ({machine.allowed} for this one)"
        hint = "turn its binding off (mpirun --bind-to none, srun --cpu-bind=none) to let cpulaunch divide them"
        machine = machine._replace(notes=(*machine.notes, Note("outer-overlap", message, hint, warning=True)))
    return outer_launcher.own_part(machine, request, rank, bound)


def _is_task_of_srun() -> bool:
    """Tell whether srun started this command, rather than a shell in which it was typed.

    The variables cannot tell, because a step that is started from the shell of `srun --pty` inherits that shell's.
    """
    task = processes.process(os.getpid())
    while task and processes.thread_name(task.parent, task.parent) != "slurmstepd":
        task = processes.process(task.parent)
    if task is None or b".batch" in processes.read(task.parent, "cmdline"):
        return False
    # Slurm gives a session of its own only to the task that gets the terminal.
    return task.pid == os.getpid() or task.session != task.pid


def _launcher_affinity(variable: str) -> CpuSet | None:
    """Return the mask of the nearest ancestor without this rank's variable, which is the outer launcher."""
    ancestor = processes.process(os.getppid())
    while ancestor and processes.environment(ancestor.pid).get(variable) == os.environ.get(variable, ""):
        ancestor = processes.process(ancestor.parent)
    try:
        return CpuSet(os.sched_getaffinity(ancestor.pid)) if ancestor else None
    except OSError:
        return None
