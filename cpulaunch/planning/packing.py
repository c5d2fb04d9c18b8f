"""The arithmetic of dividing nodes among workers. It sees only sizes, in cores."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

# Grouping nodes optimally is NP-hard. Past this many different selections of nodes, a greedy order is used.
_EXACT_SEARCH_LIMIT = 1024


def largest_fitting(ceiling: int, fits: Callable[[int], bool]) -> int:
    """Return the largest size up to `ceiling` that fits, or 0. Whatever is smaller than a fit must fit too.

    >>> largest_fitting(10, lambda size: 3 * size <= 14)
    4
    """
    low, high = 0, ceiling
    while low < high:
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low


def worker_capacity(sizes: Sequence[int], target: int, cross: bool) -> int:
    """Count the workers of at least `target` cores that nodes of these sizes hold.

    With `cross`, nodes that are too small may be joined:

    >>> worker_capacity([8, 2, 2], 4, cross=False)
    2
    >>> worker_capacity([8, 2, 2], 4, cross=True)
    3
    """
    count = sum(size // target for size in sizes)
    if cross:
        count += len(groups_of_small_nodes(sizes, target))
    return count


def groups_of_small_nodes(sizes: Sequence[int], target: int) -> list[list[int]]:
    """Join the nodes smaller than `target` into as many groups that reach it as possible.

    >>> groups_of_small_nodes([8, 4, 3, 2, 1], 5)
    [[4, 1], [3, 2]]
    """
    small = Counter(size for size in sizes if size < target)
    # Nodes of one size are interchangeable, so a selection only says how many of each size it takes.
    selections = prod(count + 1 for count in small.values())
    order = _best_order(small, target) if selections <= _EXACT_SEARCH_LIMIT else _greedy_order(small, target)
    groups = []
    open_group: list[int] = []
    for size in order:
        open_group.append(size)
        if sum(open_group) >= target:
            groups.append(open_group)
            open_group = []
    return groups


class _Grouping(NamedTuple):
    """The result of grouping nodes in one order. The better of two compares greater."""

    full_groups: int
    open_cores: int  # in the last group, which has not reached the target yet
    order: tuple[int, ...]

    def with_node(self, size: int, target: int) -> "_Grouping":
        order = (*self.order, size)
        if self.open_cores + size >= target:
            return _Grouping(self.full_groups + 1, 0, order)
        return _Grouping(self.full_groups, self.open_cores + size, order)


def _best_order(nodes: Counter[int], target: int) -> tuple[int, ...]:
    """Return the order of sizes that fills most groups, given how many nodes there are of each size.

    The best order of a selection is that of a selection with one node fewer, and then that node.

    >>> _best_order(Counter([5, 4, 4, 3, 2, 2]), 10)
    (5, 3, 2, 4, 4, 2)
    """
    sizes = list(nodes)
    best: dict[tuple[int, ...], _Grouping] = {}
    # `product` counts upwards, so each selection comes after all that it contains.
    for selection in product(*(range(nodes[size] + 1) for size in sizes)):
        candidates = [_Grouping(0, 0, ())]
        for index, size in enumerate(sizes):
            if selection[index] > 0:
                one_fewer = list(selection)
                one_fewer[index] -= 1
                candidates.append(best[tuple(one_fewer)].with_node(size, target))
        best[selection] = max(candidates)
    all_nodes = tuple(nodes.values())
    return best[all_nodes].order


def _greedy_order(nodes: Counter[int], target: int) -> tuple[int, ...]:
    """Take the smallest node that completes the open group, or else the largest.

    This order fills one group of 10, where the best one fills two:

    >>> _greedy_order(Counter([5, 4, 4, 3, 2, 2]), 10)
    (5, 4, 2, 4, 3, 2)
    """
    left = sorted(nodes.elements())
    grouping = _Grouping(0, 0, ())
    while left:
        completing = [size for size in left if grouping.open_cores + size >= target]
        size = completing[0] if completing else left[-1]
        left.remove(size)
        grouping = grouping.with_node(size, target)
    return grouping.order


def workers_per_node(sizes: Sequence[int], workers: int) -> list[int]:
    """Give each node a worker, then each further worker to the node where it would be largest.

    >>> workers_per_node([12, 4], 4)
    [3, 1]
    """
    counts = [1] * len(sizes)
    for _ in range(workers - len(sizes)):
        roomiest = max(range(len(sizes)), key=lambda index: sizes[index] / (counts[index] + 1))
        counts[roomiest] += 1
    return counts


def divide_rounding_up(total: int, divisor: int) -> int:
    return (total + divisor - 1) // divisor


def even_sizes(total: int, parts: int) -> list[int]:
    """Return sizes that add up to `total` and differ by one at most, the larger first.

    >>> even_sizes(10, 4)
    [3, 3, 2, 2]
    """
    size, extra = divmod(total, parts)
    return [size + 1] * extra + [size] * (parts - extra)


def even_sizes_within(total: int, ceilings: Sequence[int]) -> list[int]:
    """Split `total` as evenly as the ceilings allow. Each part gets at least one, even if that exceeds `total`.

    >>> even_sizes_within(9, [2, 8, 8])
    [2, 4, 3]
    >>> even_sizes_within(2, [4, 4, 4])
    [1, 1, 1]
    """

    def sizes_at(level: int) -> list[int]:
        return [min(level, ceiling) for ceiling in ceilings]

    highest_level = largest_fitting(max(ceilings), lambda level: sum(sizes_at(level)) <= total)
    sizes = sizes_at(max(1, highest_level))
    left = total - sum(sizes)
    for index, ceiling in enumerate(ceilings):
        if left > 0 and sizes[index] < ceiling:
            sizes[index] += 1
            left -= 1
    return sizes


def even_worker_counts(sizes: Sequence[int]) -> list[int]:
    """List the worker counts that use every core and give all workers the same size.

    >>> even_worker_counts([6, 6])
    [1, 2, 4, 6, 12]
    """
    counts = {1}
    for worker_size in range(1, min(sizes) + 1):
        if all(size % worker_size == 0 for size in sizes):
            counts.add(sum(sizes) // worker_size)
    if len(set(sizes)) == 1:
        # Each worker may also take the same number of whole nodes.
        counts.update(count for count in range(1, len(sizes)) if len(sizes) % count == 0)
    return sorted(counts)
