"""`--ninstances auto`, as far as the cores and the quota decide it. Memory can lower it once a worker has loaded."""

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, Request, counted
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate, has_wide_masks
from cpulaunch.planning.cores import cores_within


def with_most_workers(machine: Machine, request: Request) -> Request:
    """Ask for a worker on each core, or on as many cores as one has threads."""
    if request.ranks is not None or request.outer_ranks > 1:
        hint = "give a number, since launches that each measure their memory could disagree"
        raise UsageError("--ninstances auto cannot be used with --rank or an outer launcher such as torchrun", hint)
    if request.ncores_per_instance:
        return request  # With no count, that gives all that fit.
    singles = allocate(machine, request._replace(ncores_per_instance=1, threads=None, strict=False)).workers
    cores = cores_within(machine, CpuSet(cpu for worker in singles for cpu in worker.cpus))
    return request._replace(ninstances=max(1, min(len(singles), len(cores)) // (request.threads or 1)))


def bound(machine: Machine, request: Request, count: int) -> str:
    """Name the limit that set the count of workers, for when it was not memory."""
    limit = f"the CPU quota of {machine.quota:g}" if has_wide_masks(machine, request) else "the cores"
    return f"--ninstances auto: {counted(count, 'worker')}, bounded by {limit}"
