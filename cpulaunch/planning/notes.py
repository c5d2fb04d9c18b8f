"""The notes that explain a plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Machine, Note, Request, Worker, counted
from cpulaunch.planning import packing
from cpulaunch.planning.cores import NO_NODE, Core, Share, by_node


def explain(
    machine: Machine,
    request: Request,
    cores: Sequence[Core],
    shares: Sequence[Share],
    workers: Sequence[Worker],
    idle: Mapping[str, CpuSet],
    budget: int | None,
) -> Iterator[Note]:
    """Yield the notes on whatever may surprise a user in this plan."""
    yield from _overlap_notes(cores, workers)
    yield from _thread_notes(machine, workers, budget)
    if request.ncores_per_instance is None and len(workers) <= len(cores):
        yield from _size_notes(cores, shares, idle.get("spare"))
    elif request.ninstances is None and "spare" in idle:
        hint = "to use them, choose a --ncores-per-instance that divides each node's cores evenly"
        yield Note("spare-cores", f"CPUs {idle['spare']} are left over and stay idle", hint)
    yield from _efficiency_notes(machine, request, workers, idle)
    yield from _memory_notes(machine, shares, workers)


def _overlap_notes(cores: Sequence[Core], workers: Sequence[Worker]) -> Iterator[Note]:
    core_of = {cpu: core.cpus[0] for core in cores for cpu in core.cpus}
    taken: list[int] = []  # a core appears once for each worker on it
    for worker in workers:
        taken += {core_of[cpu] for cpu in worker.cpus}
    hint = f"--ninstances {len(cores)} or fewer gives each its own core"
    if len(workers) > len(core_of):
        message = f"{len(workers)} workers share {counted(len(core_of), 'CPU')}"
        yield Note("shared-cpus", message, hint, warning=True)
    elif len(taken) > len(set(taken)):
        message = f"{len(workers)} workers share {counted(len(set(taken)), 'physical core')} through SMT siblings"
        if len(workers) <= len(cores):
            hint = "make --ncores-per-instance a multiple of the CPUs in a core"
        yield Note("shared-cores", message, hint, warning=True)


def _thread_notes(machine: Machine, workers: Sequence[Worker], budget: int | None) -> Iterator[Note]:
    total = sum(worker.threads for worker in workers)
    if machine.quota is not None:
        quota = f"the CPU quota of {machine.quota:g}"
        if total > max(1, machine.quota) and machine.quota < len(machine.allowed):
            message = f"{total} threads exceed {quota} and will be throttled"
            yield Note("over-quota", message, "use fewer workers or threads, or raise the quota", warning=True)
        elif budget is not None:
            message = (
                f"{quota} limits the launch to {counted(total, 'thread')}, "
                "and workers are not pinned to cores of their own"
            )
            yield Note("quota", message, "to pin them, limit the container with a cpuset instead of a quota")
    if crowded := [worker for worker in workers if worker.threads > len(worker.cpus)]:
        fewest = min(len(worker.cpus) for worker in crowded)
        message = f"--threads {crowded[0].threads} is more than a worker's {counted(fewest, 'CPU')}"
        yield Note("threads-exceed-cpus", message, "drop --threads unless the threads mostly wait")


def _size_notes(cores: Sequence[Core], shares: Sequence[Share], spare: CpuSet | None) -> Iterator[Note]:
    sizes_on: dict[tuple[int, int], set[int]] = defaultdict(set)
    for share in shares:
        sizes_on[share[0].kind, share[0].node].add(len(share))
    uneven = len({frozenset(sizes) for sizes in sizes_on.values()}) > 1
    if not uneven and not spare:
        return
    nearest = " or ".join(str(count) for count in _nearest_even_counts(cores, len(shares)))
    hint = f"--ninstances {nearest} fits evenly" if nearest else ""
    if uneven:
        sizes = sorted(map(len, shares))
        yield Note("uneven", f"workers differ in size, from {sizes[0]} to {sizes[-1]} cores", hint)
    else:
        yield Note("spare-cores", f"CPUs {spare} are left over and stay idle", hint)


def _nearest_even_counts(cores: Sequence[Core], count: int) -> list[int]:
    """Return the other worker counts closest to `count` that divide the nodes evenly: two, if they tie."""
    node_sizes = [len(node) for node in by_node(cores)]
    others = [other for other in packing.even_worker_counts(node_sizes) if other != count]
    gap = min((abs(other - count) for other in others), default=0)
    return [other for other in others if abs(other - count) == gap]


def _efficiency_notes(
    machine: Machine, request: Request, workers: Sequence[Worker], idle: Mapping[str, CpuSet]
) -> Iterator[Note]:
    slow = sum(not machine.efficiency.isdisjoint(worker.cpus) for worker in workers)
    asked = request.asks_for_every_kind
    fast_ones_are_held = bool(idle.get("held", CpuSet()) - machine.efficiency)
    if "efficiency" in idle:
        hint = "more or larger workers would use them" if asked else "--use-e-cores adds them"
        yield Note("efficiency-idle", f"efficiency cores (CPUs {idle['efficiency']}) stay idle", hint)
    elif slow and (slow < len(workers) or fast_ones_are_held) and not asked:
        message = f"{slow} of {len(workers)} workers run on efficiency cores and will be slower"
        yield Note("efficiency-used", message, "use fewer or smaller workers to stay on the fast cores")
    mixed = [worker for worker in workers if worker.cpus & machine.efficiency and worker.cpus - machine.efficiency]
    if mixed and len(workers) > 1:
        message = f"worker {mixed[0].rank} mixes fast and efficiency cores, and its slowest thread sets its pace"
        yield Note(
            "kinds-mixed",
            message,
            "choose a --ncores-per-instance small enough for a worker to fit on one kind of core",
        )


def _memory_notes(machine: Machine, shares: Sequence[Share], workers: Sequence[Worker]) -> Iterator[Note]:
    if not workers[0].memory_nodes or not machine.memory_nodes:
        return
    used = NodeSet(core.node for share in shares for core in share)
    remote = used - {NO_NODE} - machine.memory_nodes
    if remote:
        message = (
            f"node {remote} has no memory that is allowed here, so its workers use the nearest allowed node's memory"
        )
        yield Note("remote-memory", message, "check cpuset.mems, or avoid that node with --node-id")
