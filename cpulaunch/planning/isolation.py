"""Warn of workers on isolated CPUs, where the kernel leaves every thread on the CPU on which it started."""

from collections.abc import Callable, Iterator

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine, Note, Plan, Request, Worker
from cpulaunch.errors import UsageError
from cpulaunch.planning.cores import cores_within

ISOLATED_CPUS = "isolated-cpus"


def isolation_notes(
    machine: Machine, request: Request, plan: Plan, plan_for: Callable[[Request], Plan]
) -> tuple[Note, ...]:
    """Return the warning about isolated CPUs, if one is due. It names only remedies that `plan_for` shows to work."""
    crowded = _crowded_workers(machine, request, plan)
    if not crowded:
        return ()
    known_warnings = _warning_codes(plan)

    def works(changed: Request) -> bool:
        try:
            other = plan_for(changed)
        except UsageError:
            return False
        return not _crowded_workers(machine, changed, other) and _warning_codes(other) <= known_warnings

    remedies = [text for text, changed in _remedies(machine, request, plan) if works(changed)]
    cpus = machine.isolated & {cpu for worker in crowded for cpu in worker.cpus}
    message = f"CPUs {cpus} are isolated from load balancing, so a worker's threads there may all run on one CPU"
    hint = ", or ".join(remedies) or "use --threads 1, so that each worker needs only one CPU"
    return (Note(ISOLATED_CPUS, message, hint, warning=True),)


def _warning_codes(plan: Plan) -> set[str]:
    return {note.code for note in plan.notes if note.warning}


def _crowded_workers(machine: Machine, request: Request, plan: Plan) -> list[Worker]:
    """List the started workers that have threads to spread. One isolated CPU is enough: they may start on it."""
    crowded = []
    for worker in plan.workers:
        started = request.starts(worker.rank)
        if started and min(worker.threads, len(worker.cpus)) > 1 and not machine.isolated.isdisjoint(worker.cpus):
            crowded.append(worker)
    return crowded


def _remedies(machine: Machine, request: Request, plan: Plan) -> Iterator[tuple[str, Request]]:
    """List options to add to the command line, each with the request that it makes."""
    # Under an outer launcher that has cut the machine, a list would have to name the other ranks' CPUs too.
    if request.outer_ranks == 1 and (cpus := _balanced_cpus(machine, request, plan)):
        yield f"--core-list {cpus} avoids them", request._replace(core_list=cpus)
    # In these cases something other than --ninstances sets the count.
    if request.ranks is None and not request.one_per_node:
        yield _one_thread_each(machine, request, plan)


def _balanced_cpus(machine: Machine, request: Request, plan: Plan) -> CpuSet:
    """Return the CPUs that the request could use, less the isolated ones."""
    cpus = machine.allowed - machine.isolated
    for reason in "not-selected", "efficiency":
        cpus -= plan.idle_reasons.get(reason, CpuSet())
    if request.uses_siblings:
        return cpus
    # Each listed CPU gets a thread, so the siblings stay out of the list.
    return CpuSet(core.cpus[0] for core in cores_within(machine, cpus))


def _one_thread_each(machine: Machine, request: Request, plan: Plan) -> tuple[str, Request]:
    cores = cores_within(machine, machine.allowed - plan.idle)
    count = min(len(cores), sum(worker.threads for worker in plan.workers))
    options = f"--ninstances {count}"
    changed = request._replace(ninstances=count)
    if request.ncores_per_instance is not None:
        options += " --ncores-per-instance 1"
        changed = changed._replace(ncores_per_instance=1)
    if request.threads is not None or any(len(core.cpus) > 1 for core in cores):
        options += " --threads 1"
        changed = changed._replace(threads=1)
    return f"{options} runs one thread per worker", changed
