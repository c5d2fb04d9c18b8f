"""Divide cores into one share a worker, along node and L3 boundaries.

The examples number the cores from 0, and write a share as `0-3`.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import groupby, islice, zip_longest
from typing import TypeVar

from cpulaunch.planning import nearness, packing
from cpulaunch.planning.cores import Core, Node, Share, by_node

_Item = TypeVar("_Item")


def balanced_shares(cores: Sequence[Core], count: int, cross: bool) -> list[Share]:
    """Make `count` shares, the smallest as large as can be. No share mixes kinds, of which there are at most `count`.

    Fast cores 0-7 and efficiency cores 8-11 give 3 workers 0-3, 4-7 and 8-11.
    """
    kinds = _nodes_by_kind(cores)
    shares = []
    for nodes, workers in zip(kinds, _workers_per_kind(kinds, count, cross), strict=True):
        if cross:
            shares += nearness.shares_along_sockets(nodes, workers, _shares_joining_nodes)
        else:
            shares += _shares_of_one_kind(nodes, workers, cross=False)
    return shares


def _nodes_by_kind(cores: Sequence[Core]) -> list[list[Node]]:
    return [list(run) for _, run in groupby(by_node(cores), lambda node: node[0].kind)]


def _workers_per_kind(kinds: list[list[Node]], count: int, cross: bool) -> list[int]:
    """Give every kind a worker. Of two kinds, the faster gets all that it holds at the best size."""
    totals = [sum(map(len, nodes)) for nodes in kinds]
    if len(kinds) != 2:
        return packing.workers_per_node(totals, count)
    fast, slow = kinds

    def capacity(nodes: list[Node], size: int) -> int:
        return packing.worker_capacity([len(node) for node in nodes], size, cross)

    def fits(size: int) -> bool:
        on_fast = capacity(fast, size)
        on_slow = capacity(slow, size)
        return on_fast > 0 and on_slow > 0 and on_fast + on_slow >= count

    smallest_share = packing.largest_fitting(sum(totals), fits)
    on_fast = min(count - 1, capacity(fast, smallest_share))
    return [on_fast, count - on_fast]


def _shares_joining_nodes(nodes: list[Node], count: int) -> list[Share]:
    return _shares_of_one_kind(nodes, count, cross=True)


def _shares_of_one_kind(nodes: list[Node], count: int, cross: bool) -> list[Share]:
    """Make `count` shares, each a part of one node or, with `cross`, several whole nodes.

    Nodes 0-7, 8-9 and 10-11 give 2 workers 0-7 and 8-11. Without `cross` they give 0-3 and 4-7.
    """
    if cross and count == 1:
        return [[core for node in nodes for core in node]]
    sizes = [len(node) for node in nodes]

    def fits(size: int) -> bool:
        return packing.worker_capacity(sizes, size, cross) >= count

    smallest_share = packing.largest_fitting(sum(sizes) // count, fits)

    # A group lists the sizes of the whole nodes that it takes. Only a single node is ever subdivided.
    large_enough = [size for size in sizes if size >= smallest_share]
    singles = sorted(large_enough, reverse=True)[:count]
    joined = []
    if cross:
        joined = packing.groups_of_small_nodes(sizes, smallest_share)[: count - len(singles)]
    groups = [[size] for size in singles] + joined
    worker_counts = packing.workers_per_node(singles, count - len(joined)) + [1] * len(joined)
    if cross:
        groups = _groups_with_spare_nodes(groups, worker_counts, sizes)

    shares = []
    for cores, workers in sorted(zip(_cores_of_groups(nodes, groups), worker_counts, strict=True)):
        shares += _even_shares(cores, workers)
    return shares


def _groups_with_spare_nodes(groups: list[list[int]], worker_counts: list[int], sizes: list[int]) -> list[list[int]]:
    """Add each node that is in no group, largest first, to the smallest group that has a single worker.

    Of nodes sized 6, 5 and 2, the groups [6] and [5] become [6] and [5, 2].
    """
    grown = [list(group) for group in groups]
    undivided = [group for group, workers in zip(grown, worker_counts, strict=True) if workers == 1]
    if undivided:
        spare = Counter(sizes) - Counter(size for group in groups for size in group)
        for size in sorted(spare.elements(), reverse=True):
            smallest = min(undivided, key=sum)
            smallest.append(size)
    return grown


def _cores_of_groups(nodes: list[Node], groups: list[list[int]]) -> list[list[Core]]:
    """Turn groups of sizes into the cores of real nodes. Taking nodes in order keeps neighbours together.

    With nodes 0-1, 2-3 and 4-7, the groups [4] and [2, 2] are 4-7 and 0-3.
    """
    unused: dict[int, deque[Node]] = defaultdict(deque)
    for node in nodes:
        unused[len(node)].append(node)
    picked = []
    for group in groups:
        cores = []
        for size in group:
            cores += unused[size].popleft()
        picked.append(sorted(cores))
    return picked


def by_cache(cores: list[Core]) -> list[list[Core]]:
    return [list(run) for _, run in groupby(cores, lambda core: core.l3)]


def _consecutive_shares(cores: list[Core], sizes: Sequence[int]) -> list[Share]:
    rest = iter(cores)
    return [list(islice(rest, size)) for size in sizes]


def _even_shares(cores: list[Core], count: int) -> list[Share]:
    """Make `count` shares that differ by one core at most, inside L3 caches where the sizes allow.

    Caches 0-4 and 5-9 give 4 workers 0-2, 3-4, 5-7 and 8-9.
    """
    caches = by_cache(cores)
    worker_counts = _workers_per_cache([len(cache) for cache in caches], count)
    if worker_counts is None:
        return sorted(_shares_of_sizes(cores, packing.even_sizes(len(cores), count)))
    shares = []
    for cache, workers in zip(caches, worker_counts, strict=True):
        shares += _consecutive_shares(cache, packing.even_sizes(len(cache), workers))
    return shares


def _workers_per_cache(sizes: list[int], count: int) -> list[int] | None:
    """Count each cache's workers, or return None if shares that differ by one core at most must cross caches.

    Caches of 6 and 4 cores hold 5 workers as [3, 2]. For 2 workers, of 5 cores each, there is no answer.
    """
    smaller_share = sum(sizes) // count
    fewest = [packing.divide_rounding_up(size, smaller_share + 1) for size in sizes]
    most = [size // smaller_share for size in sizes]
    if not sum(fewest) <= count <= sum(most):
        return None
    counts = []
    left = count - sum(fewest)
    for low, high in zip(fewest, most, strict=True):
        if low > high:
            return None
        more = min(left, high - low)
        counts.append(low + more)
        left -= more
    return counts


def _shares_of_sizes(cores: list[Core], sizes: list[int]) -> list[Share]:
    """Take shares of the given descending sizes out of single caches first, then out of what those leave.

    From caches 0-3 and 4-7, the sizes 3, 3 and 2 give 0-2, 4-6 and 3,7.
    """
    pending = deque(sizes)
    shares = []
    leftover = []
    for cache in by_cache(cores):
        free = cache
        while pending and pending[-1] <= len(free):
            # The largest size if it fits, or else the smallest.
            size = pending.popleft() if pending[0] <= len(free) else pending.pop()
            shares.append(free[:size])
            free = free[size:]
        leftover += free
    return shares + _consecutive_shares(leftover, pending)


def fixed_size_shares(
    cores: Sequence[Core], size: int, *, cross: bool, scatter: bool, sockets_first: bool = False
) -> list[Share]:
    """List every share of exactly `size` cores. The order ignores N, so that scaling up moves nobody.

    Nodes 0-4 and 5-9 with size 2 give 0-1, 2-3, 5-6 and 7-8; with `scatter`, 0-1, 5-6, 2-3 and 7-8.
    """
    shares: list[Share] = []
    for nodes in _nodes_by_kind(cores):
        per_node = [_shares_of_sizes(node, [size] * (len(node) // size)) for node in nodes]
        if scatter:
            shares += _interleaved(per_node)
        else:
            for node_shares in per_node:
                shares += node_shares
        if cross:
            shares += [joined[:size] for joined in _joined_nodes(nodes, size, sockets_first)]
    return shares


def _joined_nodes(nodes: list[Node], size: int, sockets_first: bool) -> list[Share]:
    """Join small nodes into shares of at least `size`. Joining inside each socket first may give fewer.

    Sockets with nodes 0-1, 2-3, 4-5 and 6-7, 8-9, 10-11 then give 0-3, 6-9 and 4-5,10-11 for size 4.
    """
    shares = []
    left = nodes
    if sockets_first:
        left = []
        for socket in nearness.by_socket(nodes):
            inside, unused = nearness.joined_small_nodes(socket, size)
            shares += inside
            left += unused
    across, _ = nearness.joined_small_nodes(left, size)
    return shares + across


def _interleaved(lists: Sequence[Sequence[_Item]]) -> list[_Item]:
    """Return the first item of each list, then the second of each, and so on."""
    items = []
    for row in zip_longest(*lists):
        items += [item for item in row if item is not None]
    return items


def oversubscribed_shares(cores: Sequence[Core], count: int) -> list[Share]:
    """Make more shares than there are cores: on SMT siblings first, then evenly on the same CPUs.

    Two cores with CPUs 0,2 and 1,3 give 3 workers the CPUs 0, 2 and 1,3.
    """
    # Alternating between nodes spreads the extra workers over every memory controller.
    alternating = _interleaved(by_node(cores))
    # A core has one turn for each of its CPUs, and none has its second before all have had their first.
    turns = _interleaved([[core] * len(core.cpus) for core in alternating])
    workers_on = Counter(turns[rank % len(turns)] for rank in range(count))
    shares = []
    for core in cores:
        workers = workers_on[core]
        for index in range(workers):
            first = index % len(core.cpus)
            shares.append([core._replace(cpus=core.cpus[first::workers])])
    return shares


def siblings_as_cores(cores: Sequence[Core]) -> list[Core]:
    """Treat each CPU as a core of its own, siblings next to each other.

    Two cores with CPUs 0,2 and 1,3 become four, with CPUs 0, 2, 1 and 3.
    """
    return [core._replace(cpus=(cpu,)) for core in cores for cpu in core.cpus]
