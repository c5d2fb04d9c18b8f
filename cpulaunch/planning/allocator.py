"""The allocator: a pure function from a machine and a request to a plan. docs/internals.md has its rules.

A worker's share is the cores that it gets, and its mask is the CPUs of those that it may run on.
The examples number the cores from 0, and write a share as `0-3`.
"""

from collections.abc import Sequence
from math import floor

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Claim, Machine, Plan, Request, Worker, counted, refuse_warnings
from cpulaunch.errors import UsageError
from cpulaunch.planning import division, kinds, nearness, packing, sharing
from cpulaunch.planning.cores import Core, Share, by_node, cores_within, cpus_of, kept_and_reserved, selected_cpus
from cpulaunch.planning.isolation import isolation_notes
from cpulaunch.planning.notes import explain
from cpulaunch.planning.validation import check_ranks, check_request


def allocate(machine: Machine, request: Request, claims: Sequence[Claim] = (), staying: Sequence[CpuSet] = ()) -> Plan:
    """Plan all workers, or raise a UsageError that names what does fit.

    `claims` are those of other launches. `staying` has the masks of running workers, by rank, which may stay.
    """
    check_request(request)
    plan = _plan(machine, request, claims, staying)
    notes = plan.notes + isolation_notes(machine, request, plan, lambda changed: _plan(machine, changed, (), ()))
    if request.strict:
        refuse_warnings(notes)
    return plan._replace(notes=notes)


def has_wide_masks(machine: Machine, request: Request) -> bool:
    """Tell whether a quota limits the workers, which then have more CPUs than they can use."""
    if machine.quota is None:
        return False
    cores = cores_within(machine, selected_cpus(machine, request))
    needed = _cores_of_needed_kinds(kept_and_reserved(cores, request.reserve_cores or 0)[0], request)
    return _thread_budget(machine.quota, _thread_capacity(needed, request)) is not None


def _plan(machine: Machine, request: Request, claims: Sequence[Claim], staying: Sequence[CpuSet]) -> Plan:
    selected = selected_cpus(machine, request)
    available, reserved = kept_and_reserved(cores_within(machine, selected), request.reserve_cores or 0)
    needed = _cores_of_needed_kinds(available, request)

    budget = _thread_budget(machine.quota, _thread_capacity(needed, request))
    cores = _with_kinds_kept_apart(machine, needed, request, budget)
    shares = _worker_shares(machine, cores, request, budget)
    check_ranks(request, len(shares))
    if budget is not None:
        claims = staying = ()
    holders = sharing.holders_of_each_cpu(machine, claims)
    started = [core for rank, share in enumerate(shares) if request.starts(rank) for core in share]
    if sharing.may_move(request) and (staying or any(holders[core.cpus[0]] for core in started)):
        # A free efficiency core is better than a fast one that is taken.
        cores = cores + [core._replace(kind=cores[-1].kind + 1) for core in sorted(set(available) - set(needed))]
        if request.size_counts_cpus:
            cores = division.siblings_as_cores(cores)
            holders.update(cpu for claim in claims for cpu in claim.cpus)  # A free sibling beats a CPU that is taken.
        shares = sharing.least_used_shares(request, shares, cores, holders, staying)

    thread_counts = _thread_counts(shares, request, budget)
    workers = tuple(
        Worker(rank, _mask(share, request, budget), _memory_nodes(machine, request, share), thread_counts[rank])
        for rank, share in enumerate(shares)
    )
    idle = _idle_cpus_by_reason(machine, selected, cpus_of(reserved), CpuSet(holders), workers)
    notes = machine.notes + tuple(explain(machine, request, cores, shares, workers, idle, budget))
    notes += tuple(sharing.overlap_notes(machine, request, workers, claims, staying))
    return Plan(workers, idle, notes)


def _node_count(cores: Sequence[Core]) -> int:
    return len({core.node for core in cores})


def _cores_of_needed_kinds(cores: list[Core], request: Request) -> list[Core]:
    """Leave the efficiency cores out unless they are asked for or the workers need them.

    With fast cores 0-3 and efficiency cores 4-7, up to 4 workers get 0-3 to divide, and 5 get 0-7.
    """
    fast = [core for core in cores if not core.efficient]
    if not fast or len(fast) == len(cores):
        return cores
    size = request.ncores_per_instance
    if request.one_per_node:
        return cores if request.asks_for_every_kind else fast
    fit_on_fast = len(_shares_of_asked_size(fast, request, size)) if size else len(fast)
    if (request.ninstances or 1) > fit_on_fast:
        return cores
    one_of_fixed_size = request.ninstances == 1 and size is not None
    return cores if request.asks_for_every_kind and not one_of_fixed_size else fast


def _with_kinds_kept_apart(machine: Machine, cores: list[Core], request: Request, budget: int | None) -> list[Core]:
    """Tell as many kinds of core apart as the workers allow.

    With a prime core 0, middle cores 1-4 and efficiency cores 5-7, 3 workers get a kind each, 2 get 0-4 and 5-7,
    and one gets all.
    """
    count = request.ninstances or 1
    uses_efficiency_cores = any(core.efficient for core in cores)
    asks_for_several = request.use_e_cores and request.ninstances != 1
    if not machine.efficiency or not (uses_efficiency_cores or asks_for_several):
        return cores
    present = kinds.kinds_present(machine, cores)
    size = request.ncores_per_instance
    if (count > 1 or size is not None) and _fits_unmixed(machine, cores, request, budget):
        return cores
    if size is None:
        return kinds.merged_to_at_most(present, count)

    # Only those who asked for every kind get fast and efficiency cores in one worker.
    fewest = 1 if request.asks_for_every_kind else len({core.efficient for core in cores})
    for kept_apart in range(len(present), fewest, -1):
        labelled = kinds.merged_to_at_most(present, kept_apart)
        if len(_shares_of_asked_size(labelled, request, size)) >= count:
            return labelled
    return kinds.merged_to_at_most(present, fewest)


def _fits_unmixed(machine: Machine, cores: list[Core], request: Request, budget: int | None) -> bool:
    """Tell whether keeping fast and efficiency cores apart is enough to give each worker a single kind."""
    try:
        shares = _worker_shares(machine, cores, request, budget)
    except UsageError:
        return False
    return all(len(kinds.kinds_present(machine, share)) == 1 for share in shares)


def _thread_capacity(cores: Sequence[Core], request: Request) -> int:
    """Count the threads that these cores hold: one a core, or one a CPU if siblings are used."""
    return len(cpus_of(cores)) if request.uses_siblings else len(cores)


def _thread_budget(quota: float | None, capacity: int) -> int | None:
    """Return the threads that the quota allows all workers together, or None if it does not limit them.

    With room for 8 threads, a quota of 2.5 allows 2, and a quota of 8 is no limit.
    """
    if quota is None or quota >= capacity:
        return None
    return max(1, floor(quota))


def _worker_shares(machine: Machine, cores: list[Core], request: Request, budget: int | None) -> list[Share]:
    """Return each worker's share, in the order of their ranks.

    Cores 0-6 give 2 workers 0-3 and 4-6, or 0-2 and 4-6 with `--remainder idle`.
    """
    count = request.ninstances or 1
    size = request.ncores_per_instance
    if size is not None:
        shares = _shares_of_asked_size(cores, request, size)
        fit = len(shares)
        if budget is not None:
            fit = min(fit, budget // size)
        if fit < count:
            raise _does_not_fit(cores, request, size, fit, budget)
        count = request.ninstances or fit
        if budget is None:
            return shares[:count]
        # Under a quota the size counts threads, and the workers still divide all the cores.
        cores = _with_kinds_that_hold_threads(cores, request, count, size)

    if count > len(cores):
        return division.oversubscribed_shares(cores, count)
    if request.one_per_node:
        shares = by_node(cores)
    else:
        cross = request.cross_nodes and count < _node_count(cores)
        shares = division.balanced_shares(cores, count, cross)
        shares = nearness.with_nearer_nodes(shares, machine.distances)
    if request.remainder == "idle":
        smallest = min(len(share) for share in shares)
        return [share[:smallest] for share in shares]
    return shares


def _with_kinds_that_hold_threads(cores: list[Core], request: Request, count: int, size: int) -> list[Core]:
    """Join kinds until each can have a worker, and that worker has room for its `size` threads.

    Three workers of 2 threads cannot keep a prime core 0 apart from middle cores 1-4 and efficiency cores 5-7.
    """
    if count == 1 and not request.asks_for_every_kind:
        return [core for core in cores if core.kind == cores[0].kind]
    present = kinds.by_kind(cores)
    for kept_apart in range(min(count, len(present)), 2, -1):
        labelled = kinds.merged_to_at_most(present, kept_apart)
        shares = division.balanced_shares(labelled, min(count, len(cores)), cross=False)
        if all(_thread_capacity(share, request) >= size for share in shares):
            return labelled
    return kinds.merged_to_at_most(present, min(count, 2))


def _shares_of_asked_size(cores: Sequence[Core], request: Request, size: int) -> list[Share]:
    """List all the shares of `--ncores-per-instance` that there is room for.

    With `--core-list` the size counts CPUs. Three cores with CPUs 0-1, 2-3 and 4-5 then give one worker of size 3
    the CPUs 0-2, and two such workers 0-2 and 3-5. A core is split only if the workers do not fit otherwise.
    """
    if not request.size_counts_cpus:
        return _shares_crossing_if_needed(cores, request, size)

    cpus_per_core = min(len(core.cpus) for core in cores)
    cores_per_worker = packing.divide_rounding_up(size, cpus_per_core)
    on_whole_cores = [
        division.siblings_as_cores(share)[:size]
        for share in _shares_crossing_if_needed(cores, request, cores_per_worker)
    ]
    on_split_cores = _shares_crossing_if_needed(division.siblings_as_cores(cores), request, size)
    wanted = request.ninstances or len(on_split_cores)
    return on_whole_cores if len(on_whole_cores) >= wanted else on_split_cores


def _shares_crossing_if_needed(cores: Sequence[Core], request: Request, size: int) -> list[Share]:
    """List the shares of `size` cores, joining nodes only if too few fit inside them.

    Nodes 0-3 and 4-7 give 0-2 and 4-6 for size 3, and 0-5 for size 6.
    """
    scatter = request.strategy == "scatter"
    nodes = _node_count(cores)
    within = division.fixed_size_shares(cores, size, cross=False, scatter=scatter)
    wanted = request.ninstances or nodes
    if not request.cross_nodes or len(within) >= wanted:
        return within
    # A worker may cross nodes only while there are fewer workers than nodes.
    across = division.fixed_size_shares(cores, size, cross=True, scatter=scatter)[: nodes - 1]
    near = division.fixed_size_shares(cores, size, cross=True, scatter=scatter, sockets_first=True)[: nodes - 1]
    if len(near) >= min(wanted, len(across)):
        across = near
    return across if len(across) > len(within) else within


def _does_not_fit(cores: list[Core], request: Request, size: int, fit: int, budget: int | None) -> UsageError:
    """Return the refusal that names a count and a size that do fit.

    For 3 workers of 4 cores on 8 cores, those are 2 workers, or 2 cores each.
    """
    count = request.ninstances or 1
    room = counted(len(cores), "core")
    if _node_count(cores) > 1:
        room += f" on {_node_count(cores)} nodes"
    ceiling = size - 1
    if budget is not None:
        room += f" under a quota that allows {counted(budget, 'thread')}"
        ceiling = min(ceiling, budget // count)

    def fits(smaller: int) -> bool:
        return len(_shares_of_asked_size(cores, request, smaller)) >= count

    remedies = []
    if fit:
        remedies.append(f"--ninstances {fit}")
    if smaller_size := packing.largest_fitting(ceiling, fits):
        remedies.append(f"--ncores-per-instance {smaller_size}")
    hint = f"{' or '.join(remedies)} fits" if remedies else "drop --ncores-per-instance to let workers share cores"
    return UsageError(f"{counted(count, 'worker')} of {counted(size, 'core')} cannot fit in {room}", hint)


def _mask(share: Share, request: Request, budget: int | None) -> CpuSet:
    """Return the CPUs that a worker may run on.

    Cores with CPUs 0,2 and 1,3 give 0-1, or 0-3 with siblings or under a quota.
    """
    # Under a quota the masks stay wide, or every container on a host would crowd onto the same CPUs.
    if request.uses_siblings or budget is not None:
        return cpus_of(share)
    return CpuSet(core.cpus[0] for core in share)


def _thread_counts(shares: Sequence[Share], request: Request, budget: int | None) -> list[int]:
    """Return each worker's number of threads.

    Two shares of 4 cores get 4 each. On a budget of 5 they get 3 and 2, or 2 each with `--remainder idle`.
    """
    if request.threads is not None:
        return [request.threads] * len(shares)
    capacities = [_thread_capacity(share, request) for share in shares]
    if budget is None:
        return capacities
    if request.ncores_per_instance is not None:
        return [min(request.ncores_per_instance, capacity) for capacity in capacities]
    counts = packing.even_sizes_within(budget, capacities)
    if request.remainder == "idle":
        return [min(counts)] * len(shares)
    return counts


def _memory_nodes(machine: Machine, request: Request, share: Share) -> NodeSet:
    """Return the nodes of a share's cores, with the nearest usable ones in place of any that has no memory."""
    usable = machine.memory_nodes
    if not usable or request.memory_policy == "none":
        return NodeSet()
    nearest = machine.nearest_memory or {}
    chosen: set[int] = set()
    for node in {core.node for core in share}:
        if node in usable:
            chosen.add(node)
        else:
            chosen.update(nearest.get(node, usable))
    return NodeSet(chosen)


def _idle_cpus_by_reason(
    machine: Machine, selected: CpuSet, reserved: CpuSet, held: CpuSet, workers: Sequence[Worker]
) -> dict[str, CpuSet]:
    """Give each allowed CPU that no worker has the first reason that applies to it.

    If cores have CPUs 0,2 and 1,3 and the only worker has CPU 0, then 2 is a "sibling" and 1,3 are "spare".
    """
    used = CpuSet(cpu for worker in workers for cpu in worker.cpus)
    unneeded_kind = machine.efficiency if used.isdisjoint(machine.efficiency) else CpuSet()
    idle = {}
    left = machine.allowed - used
    for reason, cpus in (
        ("not-selected", machine.allowed - selected),
        ("reserved", reserved),
        ("held", held),
        ("sibling", sharing.with_siblings(machine, used)),
        ("efficiency", unneeded_kind),
        ("spare", machine.allowed),
    ):
        if found := left & cpus:
            idle[reason] = found
            left -= found
    return idle
