"""Choose cores that the other launches on the machine do not hold.

The examples number the cores from 0, and write a share as `0-3`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Claim, Machine, Note, Request, Worker
from cpulaunch.planning import division
from cpulaunch.planning.cores import Core, Share, by_node

OVERLAP = "other-launch"


def redirected(request: Request) -> Request:
    """Default a redirected request to one worker. TorchServe gives no count for a model that has only one."""
    if request.ninstances is None and request.ranks is None:
        request = request._replace(ninstances=1, one_per_node=False)
    return request._replace(redirected=True)


def may_move(request: Request) -> bool:
    """Tell whether a request is for a part of the machine, and leaves it to the launcher to choose which part."""
    names_its_place = request.size_counts_cpus or request.ranks is not None or request.outer_ranks > 1
    is_open = request.redirected or (request.ninstances is not None and not names_its_place)
    return is_open and request.ncores_per_instance is not None


def with_siblings(machine: Machine, cpus: CpuSet) -> CpuSet:
    """Return `cpus` with their SMT siblings, since a launch that holds one CPU of a core holds the whole core."""
    return CpuSet(cpu for core in machine.cores if not cpus.isdisjoint(core) for cpu in core)


def holders_of_each_cpu(machine: Machine, claims: Sequence[Claim]) -> Counter[int]:
    return Counter(cpu for claim in claims for cpu in with_siblings(machine, claim.cpus))


def least_used_shares(
    request: Request, usual: list[Share], cores: list[Core], holders: Counter[int], staying: Sequence[CpuSet]
) -> list[Share]:
    """Replace each of the `usual` shares with the least used one of its shape. Running workers are `staying`.

    On nodes 0-3 and 4-7 with 0 and 3 held, 0-1 and 2-3 become 1-2 and 4-5.
    """
    size = len(usual[0])
    kept = [[core for core in cores if core.cpus[0] in mask] for mask in staying[: len(usual)]]
    shares = {rank: share for rank, share in enumerate(kept) if len(share) == size}
    left = [core for core in cores if not any(core in share for share in shares.values())]
    for rank, model in sorted(enumerate(usual), key=lambda pair: not request.starts(pair[0])):
        if rank in shares:
            continue
        options = list(_inside_nodes(left, size, holders))
        if len({core.node for core in model}) > 1:
            options += _across_nodes(left, size, holders)
        if set(model) <= set(left):
            options.insert(0, model)
        if not options:
            return usual
        shares[rank] = min(options, key=lambda option: _cost(option, model, holders))
        left = [core for core in left if core not in shares[rank]]
    return [shares[rank] for rank in range(len(usual))]


def _cost(share: Share, model: Share, holders: Counter[int]) -> tuple[int, ...]:
    return (
        sum(holders[core.cpus[0]] for core in share),
        sum(core.efficient for core in share),
        len({core.node for core in share}),
        len({core.l3 for core in share}),
        share[0].node != model[0].node,
    )


def _inside_nodes(cores: list[Core], size: int, holders: Counter[int]) -> Iterator[Share]:
    """Yield the least used cores of each L3 cache, and of the rest of its node from each cache on."""
    for node in by_node(cores):
        caches = division.by_cache(node)
        for group in *caches, *(node[node.index(cache[0]) :] for cache in caches):
            if len(group) >= size:
                yield sorted(sorted(group, key=lambda core: holders[core.cpus[0]])[:size])


def _across_nodes(cores: list[Core], size: int, holders: Counter[int]) -> Iterator[Share]:
    """Yield what the free cores give, then what they give with those that one launch holds, and so on."""
    for most in sorted({holders[core.cpus[0]] for core in cores}):
        tolerable = [core for core in cores if holders[core.cpus[0]] <= most]
        yield from division.fixed_size_shares(tolerable, size, cross=True, scatter=False, sockets_first=True)


def overlap_notes(
    machine: Machine, request: Request, workers: Sequence[Worker], claims: Sequence[Claim], staying: Sequence[CpuSet]
) -> Iterator[Note]:
    """Warn of the shared CPUs that the launch does not have already."""
    started = [worker for worker in workers if request.starts(worker.rank)]
    ours = CpuSet(cpu for worker in started for cpu in worker.cpus) - {cpu for mask in staying for cpu in mask}
    shared = {claim: ours & with_siblings(machine, claim.cpus) for claim in claims}
    rivals = [claim for claim in claims if shared[claim]]
    if not rivals:
        return
    cpus = CpuSet(cpu for claim in rivals for cpu in shared[claim])
    # A note ends up in logs and reports, and another launch's command line may hold a secret.
    names = ", ".join(f"launch {claim.pid}" if claim.command else str(claim) for claim in rivals[:2])
    names += f" and {len(rivals) - 2} more" if len(rivals) > 2 else ""
    message = f"CPUs {cpus} are shared with {names}"
    if may_move(request):
        yield Note(
            OVERLAP,
            f"too few cores are free, so {message}",
            "ask for fewer cores, or stop another launch",
            warning=True,
        )
    else:
        hint = "to keep launches apart, give each --ninstances and --ncores-per-instance, and do not name its cores"
        if request.redirected:
            hint = "with --ncores-per-instance in cpu_launcher_args, each worker takes free cores"
        yield Note(OVERLAP, message, hint, warning=True)
