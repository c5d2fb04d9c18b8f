"""Find this process's share of the machine when another launcher started it."""

import os
from collections.abc import Mapping

from cpulaunch.core import outer
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, Note, Request
from cpulaunch.host import processes
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.machine import read_machine
from cpulaunch.host.sysroot import Sysroot


def read_share(root: Sysroot, request: Request, environ: Mapping[str, str], detect: bool) -> tuple[Machine, Request]:
    """Read the machine, and narrow it or the request to what an enclosing launcher leaves to this process."""
    machine = read_machine(root)
    if root.live:
        machine = outer.within_worker(machine, environ)
    # Whoever passes --rank is dividing the machine already.
    rank = outer.detect(environ) if detect and request.ranks is None else None
    if rank is None:
        return machine, request
    cpuset = Cgroups(root).cpus()
    shared = machine.online & cpuset[0] if cpuset else machine.online
    if root.live:
        shared &= _launcher_affinity(rank.variable) or machine.allowed
    bound = outer.is_bound(rank, environ, machine, shared)
    if bound and len(machine.allowed) * rank.size > len(shared) > len(machine.allowed):
        message = f"{rank.launcher} bound {rank.size} ranks to overlapping CPUs ({machine.allowed} for this one)"
        hint = "turn its binding off (mpirun --bind-to none, srun --cpu-bind=none) to let cpulaunch divide them"
        machine = machine._replace(notes=(*machine.notes, Note("outer-overlap", message, hint, warning=True)))
    return outer.take_share(machine, request, rank, bound)


def _launcher_affinity(variable: str) -> CpuSet | None:
    """Return the mask of the nearest ancestor without this rank's variable, which is the outer launcher."""
    ancestor = processes.process(os.getppid())
    while ancestor and processes.environment(ancestor.pid).get(variable) == os.environ.get(variable, ""):
        ancestor = processes.process(ancestor.parent)
    try:
        return CpuSet(os.sched_getaffinity(ancestor.pid)) if ancestor else None
    except OSError:
        return None
