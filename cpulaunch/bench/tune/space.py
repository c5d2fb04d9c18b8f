"""The launches that `tune` chooses among."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cpulaunch.core.model import Machine, Plan, Request, Worker
from cpulaunch.errors import UsageError
from cpulaunch.planning import packing
from cpulaunch.planning.allocator import allocate
from cpulaunch.planning.cores import by_node, cores_within

_MAX_COUNTS = 10
# The codes of the notes that rule a layout out, unless it is the first that fits.
_OVERLOADED = "over-quota", "shared-cpus", "threads-exceed-cpus"


class Choice(NamedTuple):
    """A choice is a named set of launch options that `tune` can try."""

    name: str
    options: tuple[str, ...]


def layouts(machine: Machine, request: Request) -> list[Choice]:
    """List distinct ways to lay out workers and threads. What the user has fixed stays fixed.

    The launch as the user wrote it comes first, then the most workers, then the rest from coarse to fine, in case time
    runs out.
    """
    found: dict[tuple[Worker, ...], Choice] = {}
    for candidate in (request, *_requests(machine, request)):
        try:
            plan = allocate(machine, candidate)
        except UsageError:
            continue
        if not found or not is_overloaded(plan):
            found.setdefault(plan.workers, _choice(request, candidate, plan))
    named: dict[str, Choice] = {}
    for choice in found.values():
        named.setdefault(choice.name, choice)
    first, *rest = _coarse_to_fine(list(named.values()))
    most = found[max(found, key=lambda workers: ("+" not in found[workers].name, len(workers)))]
    return [first, *sorted(rest, key=lambda choice: choice != most)]


def is_overloaded(plan: Plan) -> bool:
    return any(note.code in _OVERLOADED for note in plan.notes)


def _coarse_to_fine(choices: list[Choice]) -> list[Choice]:
    """Reorder so that any beginning of the list covers its whole range: of eight, 0, 4, 2, 6, 1, 5, 3, 7."""

    def reversed_bits(index: int) -> str:
        return f"{index:08b}"[::-1]

    return [choices[index] for index in sorted(range(len(choices)), key=reversed_bits)]


def _requests(machine: Machine, request: Request) -> Iterator[Request]:
    count_is_fixed = request.ninstances or request.ncores_per_instance or request.one_per_node
    for variant in _core_variants(machine, request):
        if count_is_fixed:
            yield variant
        else:
            for count in _worker_counts(machine, variant):
                yield variant._replace(ninstances=count)
    if request.threads is None and request.ncores_per_instance is None:
        # A small model can be faster on fewer cores than there are.
        plan = allocate(machine, request._replace(use_logical_cores=False, strict=False))
        cores = min(worker.threads for worker in plan.workers)
        for divisor in 2, 4, 8:
            if cores >= divisor:
                yield request._replace(ninstances=request.ninstances or 1, ncores_per_instance=cores // divisor)


def _core_variants(machine: Machine, request: Request) -> list[Request]:
    """List the request as it is, and with SMT siblings, efficiency cores or both added."""
    variants = [request]
    if not request.use_logical_cores:
        variants.append(request._replace(use_logical_cores=True))
    if machine.efficiency and not request.use_e_cores:
        variants += [variant._replace(use_e_cores=True) for variant in variants]
    return variants


def _worker_counts(machine: Machine, request: Request) -> list[int]:
    """Choose worker counts about a factor of two apart, preferring those that divide the nodes evenly."""
    whole = allocate(machine, request._replace(ninstances=1, threads=None, strict=False))
    all_threads = sum(worker.threads for worker in whole.workers)
    most = max(1, all_threads // (request.threads or 1))
    if machine.quota and machine.quota < len(machine.allowed):
        sizes = [most]  # Under a quota it is the threads that must divide evenly.
    else:
        used_cores = cores_within(machine, machine.allowed - whole.idle)
        sizes = [len(node) for node in by_node(used_cores)]
    even = packing.even_worker_counts(sizes)
    counts = {most, *even} if len(even) <= _MAX_COUNTS else {most, even[-1]}
    power = 1
    while power <= most:
        nearest = min(even, key=lambda count: max(count / power, power / count))
        counts.add(nearest if 0.7 < nearest / power < 1.4 else power)
        power *= 2
    return sorted(count for count in counts if count <= most)


def _choice(asked: Request, request: Request, plan: Plan) -> Choice:
    threads = sorted({worker.threads for worker in plan.workers})
    name = f"{len(plan.workers)} x {threads[0]}"
    if len(threads) > 1:
        name += f"-{threads[-1]}"
    options = []
    if not asked.ninstances and not asked.one_per_node:
        options += ["--ninstances", str(len(plan.workers))]
    if request.ncores_per_instance != asked.ncores_per_instance:
        options += ["--ncores-per-instance", str(request.ncores_per_instance)]
    if request.use_logical_cores and not asked.use_logical_cores:
        name += " +siblings"
        options.append("--use-logical-cores")
    if request.use_e_cores and not asked.use_e_cores:
        name += " +e-cores"
        options.append("--use-e-cores")
    return Choice(name, tuple(options))


def is_tried_first(choice: Choice) -> bool:
    """Tell whether a choice changes only the matrix kernels or malloc, which often matter as much as the layout."""
    return len(choice.options) == 2 and choice.options[0] in ("--matmul", "--huge-pages", "--memory-allocator")


def library_choices(allocators: Sequence[str], runtimes: Sequence[str]) -> list[Choice]:
    """List the combinations of allocator and OpenMP runtime other than the default one."""
    mallocs = [Choice("", ()), *(Choice(f"+{name}", ("--memory-allocator", name)) for name in allocators)]
    openmps = [Choice("", ()), *(Choice(f"+{name}-omp", ("--omp-runtime", name)) for name in runtimes)]
    pairs = [(malloc, openmp) for openmp in openmps for malloc in mallocs][1:]
    return [Choice(f"{malloc.name} {openmp.name}".strip(), malloc.options + openmp.options) for malloc, openmp in pairs]
