"""Divide a pool of cores into one share a worker, along node and L3 boundaries."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, islice, zip_longest

from cpulaunch.core import packing
from cpulaunch.core.pool import Core, by_node

Share = list[Core]


def divide(cores: Sequence[Core], count: int, cross: bool) -> list[Share]:
    """Make `count` shares, the smallest as large as can be. No share mixes efficiency and fast cores."""
    fast, slow = _nodes_by_kind(cores)
    if not fast or not slow or count == 1:
        return _divide_nodes(fast or slow, count, cross)

    def room(nodes: list[Share], size: int) -> int:
        return packing.capacity([len(node) for node in nodes], size, cross)

    def fits(size: int) -> bool:
        on_fast, on_slow = room(fast, size), room(slow, size)
        return on_fast > 0 and on_slow > 0 and on_fast + on_slow >= count

    on_fast = min(count - 1, room(fast, packing.largest(len(cores), fits)))
    return _divide_nodes(fast, on_fast, cross) + _divide_nodes(slow, count - on_fast, cross)


def _nodes_by_kind(cores: Sequence[Core]) -> tuple[list[Share], list[Share]]:
    nodes = by_node(cores)
    return [node for node in nodes if not node[0].efficient], [node for node in nodes if node[0].efficient]


def _divide_nodes(nodes: list[Share], count: int, cross: bool) -> list[Share]:
    if cross and count == 1:
        return [[core for node in nodes for core in node]]
    sizes = [len(node) for node in nodes]
    target = packing.largest(sum(sizes) // count, lambda size: packing.capacity(sizes, size, cross) >= count)

    # A group lists the sizes of the whole nodes that it takes. Only a single node is ever subdivided.
    singles = sorted((size for size in sizes if size >= target), reverse=True)[:count]
    joined = packing.combine(sizes, target)[: count - len(singles)] if cross else []
    groups = [[size] for size in singles] + joined
    workers = packing.apportion(singles, count - len(joined)) + [1] * len(joined)
    if cross and (undivided := [group for group, here in zip(groups, workers, strict=True) if here == 1]):
        spare = Counter(sizes) - Counter(size for group in groups for size in group)
        for size in sorted(spare.elements(), reverse=True):
            min(undivided, key=sum).append(size)

    placed = sorted(zip(_pick_nodes(nodes, groups), workers, strict=True))
    return [share for cores, here in placed for share in _cut(cores, here)]


def _pick_nodes(nodes: list[Share], groups: list[list[int]]) -> list[Share]:
    """Turn groups of sizes into groups of real nodes. Taking them in order keeps neighbours together."""
    waiting = {size: iter([node for node in nodes if len(node) == size]) for size in set(map(len, nodes))}
    return [sorted(core for size in group for core in next(waiting[size])) for group in groups]


def _by_cache(cores: Share) -> list[Share]:
    return [list(run) for _, run in groupby(cores, lambda core: core.l3)]


def _slices(cores: Share, sizes: Sequence[int]) -> list[Share]:
    rest = iter(cores)
    return [list(islice(rest, size)) for size in sizes]


def _cut(cores: Share, count: int) -> list[Share]:
    """Cut a node into shares that differ by one core at most, inside L3 caches where the sizes allow."""
    caches, small = _by_cache(cores), len(cores) // count
    counts = [-(-len(cache) // (small + 1)) for cache in caches]
    most = [len(cache) // small for cache in caches]
    if sum(counts) <= count <= sum(most) and all(low <= high for low, high in zip(counts, most, strict=True)):
        left, shares = count - sum(counts), []
        for cache, low, high in zip(caches, counts, most, strict=True):
            more = min(left, high - low)
            left -= more
            shares += _slices(cache, packing.split_evenly(len(cache), low + more))
        return shares
    return sorted(_carve(cores, packing.split_evenly(len(cores), count)))


def _carve(cores: Share, sizes: list[int]) -> list[Share]:
    """Take shares of the given descending sizes out of single caches first, then out of what those leave."""
    pending, shares, leftover = sizes[:], [], []
    for cache in _by_cache(cores):
        start = 0
        while pending and pending[-1] <= len(cache) - start:
            size = pending.pop(0 if pending[0] <= len(cache) - start else -1)
            shares.append(cache[start : start + size])
            start += size
        leftover += cache[start:]
    return shares + _slices(leftover, pending)


def fixed_shares(cores: Sequence[Core], size: int, *, cross: bool, scatter: bool) -> list[Share]:
    """List every share of exactly `size` cores. The order ignores N, so that scaling up moves nobody."""
    shares: list[Share] = []
    for nodes in _nodes_by_kind(cores):
        per_node = [_carve(node, [size] * (len(node) // size)) for node in nodes]
        shares += [share for row in (zip_longest(*per_node) if scatter else per_node) for share in row if share]
        if cross:
            groups = packing.combine([len(node) for node in nodes], size)
            shares += [group[:size] for group in _pick_nodes(nodes, groups)]
    return shares


def crowd(cores: Sequence[Core], count: int) -> list[Share]:
    """Seat more workers than cores: on siblings first, then evenly on the same CPUs."""
    # Alternating between nodes spreads the extra workers over every memory controller.
    turn = [core for row in zip_longest(*by_node(cores)) for core in row if core]
    widths = [len(core.cpus) for core in turn]
    rounds, rest = divmod(count, sum(widths))
    seats = [core for depth in range(max(widths)) for core in turn if depth < len(core.cpus)]
    extra = Counter(seats[:rest])
    shares = []
    for core in cores:
        here = rounds * len(core.cpus) + extra[core]
        for seat in range(here):
            shares.append([core._replace(cpus=core.cpus[seat % len(core.cpus) :: here])])
    return shares


def split_siblings(cores: Sequence[Core]) -> list[Core]:
    """Treat each CPU as a core of its own, siblings next to each other."""
    return [core._replace(cpus=(cpu,)) for core in cores for cpu in core.cpus]
