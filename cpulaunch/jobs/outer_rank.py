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


def read_own_part(
    root: Sysroot, request: Request, environ: Mapping[str, str], settings: Settings
) -> tuple[Machine, Request]:
    """Read the machine, and narrow it or the request to what an enclosing launcher leaves to this process."""
    machine = read_machine(root)
    if root.live:
        machine = outer_launcher.within_worker(machine, environ)
    # Whoever passes --rank is dividing the machine already.
    if settings.pinning.no_outer_launcher or request.ranks is not None:
        return machine, request
    rank = outer_launcher.detect(environ)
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


def _launcher_affinity(variable: str) -> CpuSet | None:
    """Return the mask of the nearest ancestor without this rank's variable, which is the outer launcher."""
    ancestor = processes.process(os.getppid())
    while ancestor and processes.environment(ancestor.pid).get(variable) == os.environ.get(variable, ""):
        ancestor = processes.process(ancestor.parent)
    try:
        return CpuSet(os.sched_getaffinity(ancestor.pid)) if ancestor else None
    except OSError:
        return None
