"""The allocator: a pure function from a machine and a request to a plan. docs/placement.md has its rules."""

from collections.abc import Iterator, Sequence
from math import floor

from cpulaunch.core import division, packing, remarks
from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.division import Share
from cpulaunch.core.model import (
    MAX_WORKERS,
    MEMORY_POLICIES,
    REMAINDERS,
    STRATEGIES,
    Machine,
    Plan,
    Request,
    Worker,
    counted,
    refuse_warnings,
)
from cpulaunch.core.pool import Core, by_node, cores_within, cpus_of, reserve, selected_cpus
from cpulaunch.errors import LimitError, UsageError


def allocate(machine: Machine, request: Request) -> Plan:
    """Plan all workers, or raise a UsageError that names what does fit."""
    _validate(request)
    selected = selected_cpus(machine, request)
    available, reserved = reserve(cores_within(machine, selected), request.reserve_cores or 0)
    cores = _needed_kinds(available, request)

    siblings = request.use_logical_cores or request.core_list is not None
    budget = _thread_budget(machine.quota, len(cpus_of(cores)) if siblings else len(cores))
    shares = _shares(cores, request, budget)
    _check_ranks(request, len(shares))

    # Under a quota the masks stay wide, or every container on a host would crowd onto the same CPUs.
    wide = siblings or budget is not None
    masks = [cpus_of(share) if wide else CpuSet(core.cpus[0] for core in share) for share in shares]
    room = [len(mask) if siblings else len(share) for mask, share in zip(masks, shares, strict=True)]
    threads = _threads(room, request, budget)
    workers = tuple(
        Worker(rank, masks[rank], _memory_nodes(machine, request, share), threads[rank])
        for rank, share in enumerate(shares)
    )
    idle = dict(_idle_reasons(machine, selected, cpus_of(reserved), workers))
    notes = machine.notes + tuple(remarks.explain(machine, request, cores, shares, workers, idle, budget))
    if request.strict:
        refuse_warnings(notes)
    return Plan(workers, idle, notes)


def _validate(request: Request) -> None:
    for flag, value, least in (
        ("--ninstances", request.ninstances, 1),
        ("--ncores-per-instance", request.ncores_per_instance, 1),
        ("--threads", request.threads, 1),
        ("--reserve-cores", request.reserve_cores or 0, 0),
    ):
        if value is not None and (not isinstance(value, int) or value < least):
            raise UsageError(f"{flag} cannot be {value!r}", f"give a whole number from {least} up")
    for flag, word, choices in (
        ("--remainder", request.remainder, REMAINDERS),
        ("--memory-policy", request.memory_policy, MEMORY_POLICIES),
        ("--strategy", request.strategy, STRATEGIES),
    ):
        if word not in choices:
            raise UsageError(f"{flag} cannot be {word!r}", f"choose among {', '.join(choices)}")
    for flag, ids in ("--core-list", request.core_list), ("--node-id", request.node_ids), ("--rank", request.ranks):
        if ids is not None and not ids:
            raise UsageError(f"{flag} is empty", "list at least one, or leave it out")
    _check_count(request.ninstances or 1)


def _check_count(count: int) -> None:
    if count > MAX_WORKERS:
        raise LimitError(f"{count:,} workers is past the limit", f"ask for at most {MAX_WORKERS:,} with --ninstances")


def _check_ranks(request: Request, count: int) -> None:
    _check_count(count)
    if missing := [rank for rank in request.ranks or () if not (isinstance(rank, int) and 0 <= rank < count)]:
        raise UsageError(
            f"there is no rank {missing[0]!r} among {counted(count, 'worker')}",
            f"ranks run from 0 to {count - 1}; set --ninstances to plan more",
        )


def _node_count(cores: Sequence[Core]) -> int:
    return len({core.node for core in cores})


def _may_cross(cores: Sequence[Core], request: Request, count: int) -> bool:
    return request.cross_nodes and count < _node_count(cores)


def _needed_kinds(cores: list[Core], request: Request) -> list[Core]:
    """Leave the efficiency cores out unless they are asked for or the workers need them."""
    fast = [core for core in cores if not core.efficient]
    if len(fast) in (0, len(cores)) or request.one_per_node:
        return fast or cores
    count, size = request.ninstances or 1, request.ncores_per_instance
    if count > (len(_sized_shares(fast, request, size)) if size else len(fast)):
        return cores
    asked = request.use_e_cores or request.core_list is not None
    single = request.ninstances == 1 or (request.ninstances is None and size is None)
    return cores if asked and not single else fast


def _thread_budget(quota: float | None, usable: int) -> int | None:
    return max(1, floor(quota)) if quota is not None and quota < usable else None


def _shares(cores: list[Core], request: Request, budget: int | None) -> list[Share]:
    size, count = request.ncores_per_instance, request.ninstances
    if size is not None:
        shares = _sized_shares(cores, request, size)
        fit = len(shares) if budget is None else min(len(shares), budget // size)
        if fit < (count or 1):
            raise _does_not_fit(cores, request, size, fit, budget)
        if budget is None:
            return shares[:count]
        count = count or fit
    count = count or 1
    if count > len(cores):
        return division.crowd(cores, count)
    shares = (
        by_node(cores) if request.one_per_node else division.divide(cores, count, _may_cross(cores, request, count))
    )
    if request.remainder == "idle":
        smallest = min(map(len, shares))
        return [share[:smallest] for share in shares]
    return shares


def _sized_shares(cores: Sequence[Core], request: Request, size: int) -> list[Share]:
    """List all the shares of `--ncores-per-instance` that there is room for."""
    if not (request.siblings_count_as_cores or request.core_list is not None):
        return _fixed_shares(cores, request, size)
    # The size counts CPUs. Keep each core whole if the workers still fit that way.
    width = min(len(core.cpus) for core in cores)
    whole = [division.split_siblings(share)[:size] for share in _fixed_shares(cores, request, -(-size // width))]
    split = _fixed_shares(division.split_siblings(cores), request, size)
    return whole if len(whole) >= (request.ninstances or len(split)) else split


def _fixed_shares(cores: Sequence[Core], request: Request, size: int) -> list[Share]:
    scatter = request.strategy == "scatter"
    within = division.fixed_shares(cores, size, cross=False, scatter=scatter)
    if not request.cross_nodes or len(within) >= (request.ninstances or _node_count(cores)):
        return within
    across = division.fixed_shares(cores, size, cross=True, scatter=scatter)[: _node_count(cores) - 1]
    return max(within, across, key=len)


def _does_not_fit(cores: list[Core], request: Request, size: int, fit: int, budget: int | None) -> UsageError:
    count = request.ninstances or 1
    room = counted(len(cores), "core")
    if _node_count(cores) > 1:
        room += f" on {_node_count(cores)} nodes"
    if budget is not None:
        room += f" under a quota that allows {counted(budget, 'thread')}"
    smaller = packing.largest(
        min(size - 1, (budget or size * count) // count), lambda k: len(_sized_shares(cores, request, k)) >= count
    )
    remedies = [f"--ninstances {fit}"] * bool(fit) + [f"--ncores-per-instance {smaller}"] * bool(smaller)
    return UsageError(
        f"{counted(count, 'worker')} of {counted(size, 'core')} cannot fit in {room}",
        f"{' or '.join(remedies)} fits" if remedies else "drop --ncores-per-instance to let workers share cores",
    )


def _threads(room: list[int], request: Request, budget: int | None) -> list[int]:
    if request.threads is not None:
        return [request.threads] * len(room)
    if budget is None:
        return room
    if request.ncores_per_instance is not None:
        return [min(request.ncores_per_instance, most) for most in room]
    dealt = packing.deal(budget, room)
    return [min(dealt)] * len(room) if request.remainder == "idle" else dealt


def _memory_nodes(machine: Machine, request: Request, share: Share) -> NodeSet:
    usable = machine.memory_nodes
    if not usable or request.memory_policy == "none":
        return NodeSet()
    own = {core.node for core in share}
    nearest = machine.nearest_memory or {}
    return NodeSet(memory for node in own for memory in ({node} if node in usable else nearest.get(node, usable)))


def _idle_reasons(
    machine: Machine, selected: CpuSet, reserved: CpuSet, workers: Sequence[Worker]
) -> Iterator[tuple[str, CpuSet]]:
    used = CpuSet(cpu for worker in workers for cpu in worker.cpus)
    left = machine.allowed - used
    for reason, cpus in (
        ("not-selected", machine.allowed - selected),
        ("reserved", reserved),
        ("sibling", CpuSet(cpu for core in machine.cores if not used.isdisjoint(core) for cpu in core)),
        ("efficiency", machine.efficiency if used.isdisjoint(machine.efficiency) else CpuSet()),
        ("spare", machine.allowed),
    ):
        if found := left & cpus:
            yield reason, found
            left -= found
