"""The launches that `tune` chooses among."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cpulaunch.core import packing
from cpulaunch.core.allocator import allocate
from cpulaunch.core.model import Machine, Plan, Request
from cpulaunch.core.pool import by_node, cores_within
from cpulaunch.errors import UsageError

_MAX_COUNTS = 10


class Choice(NamedTuple):
    """A few launch options, and a name for them."""

    name: str
    options: tuple[str, ...]


def layouts(machine: Machine, request: Request) -> list[Choice]:
    """List distinct ways to lay out workers and threads. What the user has fixed stays fixed.

    The launch as the user wrote it comes first, and the rest from coarse to fine, in case time runs out.
    """
    found: dict[object, Choice] = {}
    for candidate in (request, *_requests(machine, request)):
        try:
            plan = allocate(machine, candidate)
        except UsageError:
            continue
        if not found or not any(
            note.code in ("over-quota", "shared-cpus", "threads-exceed-cpus") for note in plan.notes
        ):
            found.setdefault(plan.workers, _choice(request, candidate, plan))
    named: dict[str, Choice] = {}
    for choice in found.values():
        named.setdefault(choice.name, choice)
    choices = list(named.values())
    # Sorting by reversed bits makes any beginning of the list cover its whole range.
    return [choices[index] for index in sorted(range(len(choices)), key=lambda index: f"{index:08b}"[::-1])]


def _requests(machine: Machine, request: Request) -> Iterator[Request]:
    for efficiency in dict.fromkeys((request.use_e_cores, bool(machine.efficiency))):
        for siblings in dict.fromkeys((request.use_logical_cores, True)):
            base = request._replace(use_e_cores=efficiency or request.use_e_cores, use_logical_cores=siblings)
            if request.ninstances or request.ncores_per_instance or request.one_per_node:
                yield base
            else:
                yield from (base._replace(ninstances=count) for count in _counts(machine, base))
    if request.threads is None and request.ncores_per_instance is None:
        # A small model can be faster on fewer cores than there are.
        cores = min(worker.threads for worker in allocate(machine, request._replace(use_logical_cores=False)).workers)
        count = request.ninstances or 1
        sizes = (cores >> shift for shift in range(1, 4) if cores >> shift)
        yield from (request._replace(ninstances=count, ncores_per_instance=size) for size in sizes)


def _counts(machine: Machine, request: Request) -> list[int]:
    """Choose worker counts about a factor of two apart, preferring those that divide the nodes evenly."""
    whole = allocate(machine, request._replace(ninstances=1 + request.use_e_cores, threads=None, strict=False))
    most = max(1, sum(worker.threads for worker in whole.workers) // (request.threads or 1))
    nodes = by_node(cores_within(machine, machine.allowed - whole.idle))
    even = packing.even_worker_counts(
        [most] if machine.quota and machine.quota < len(machine.allowed) else list(map(len, nodes))
    )
    counts = {most, *even} if len(even) <= _MAX_COUNTS else {most, even[-1]}
    for power in (1 << shift for shift in range(most.bit_length())):
        nearest = min(even, key=lambda count: max(count / power, power / count))
        counts.add(nearest if 0.7 < nearest / power < 1.4 else power)
    return sorted(count for count in counts if count <= most)


def _choice(asked: Request, request: Request, plan: Plan) -> Choice:
    threads = sorted({worker.threads for worker in plan.workers})
    name = f"{len(plan.workers)} x {threads[0]}" + f"-{threads[-1]}" * (len(threads) > 1)
    options = [] if asked.ninstances or asked.one_per_node else ["--ninstances", str(len(plan.workers))]
    if request.ncores_per_instance != asked.ncores_per_instance:
        options += ["--ncores-per-instance", str(request.ncores_per_instance)]
    if request.use_logical_cores and not asked.use_logical_cores:
        name += " +siblings"
        options.append("--use-logical-cores")
    if request.use_e_cores and not asked.use_e_cores:
        name += " +e-cores"
        options.append("--use-e-cores")
    return Choice(name, tuple(options))


def library_choices(allocators: Sequence[str], runtimes: Sequence[str]) -> list[Choice]:
    """List the combinations of allocator and OpenMP runtime other than the default one."""
    choices = []
    for runtime in ("", *runtimes):
        for allocator in ("", *allocators):
            names = [{"default": "untuned-malloc"}.get(allocator, allocator), runtime and f"{runtime}-omp"]
            options = ("--memory-allocator", allocator) * bool(allocator) + ("--omp-runtime", runtime) * bool(runtime)
            choices.append(Choice(" ".join(f"+{name}" for name in names if name), options))
    return choices[1:]
