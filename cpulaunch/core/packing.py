"""The arithmetic of sharing nodes out among workers. It sees only sizes, in cores."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from math import prod

# Grouping nodes optimally is NP-hard. Past this many combinations of node sizes, a greedy order is used.
_EXACT_SEARCH_LIMIT = 1024


def largest(ceiling: int, fits: Callable[[int], bool]) -> int:
    """Return the largest size up to `ceiling` that fits, or 0. Whatever is smaller than a fit must fit too."""
    low, high = 0, ceiling
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def capacity(sizes: Sequence[int], target: int, cross: bool) -> int:
    """Count the workers of at least `target` cores that nodes of these sizes hold."""
    return sum(size // target for size in sizes) + (len(combine(sizes, target)) if cross else 0)


def combine(sizes: Sequence[int], target: int) -> list[list[int]]:
    """Join the nodes smaller than `target` into as many groups that reach it as possible."""
    small = Counter(size for size in sizes if size < target)
    exact = prod(count + 1 for count in small.values()) <= _EXACT_SEARCH_LIMIT
    groups: list[list[int]] = [[]]
    for size in _best_order(small, target) if exact else _greedy_order(small, target):
        groups[-1].append(size)
        if sum(groups[-1]) >= target:
            groups.append([])
    return groups[:-1]


def _best_order(nodes: Counter[int], target: int) -> tuple[int, ...]:
    """For every sub-multiset, keep the order that fills most groups and then leaves the fullest open one."""
    sizes = list(nodes)
    best: dict[tuple[int, ...], tuple[int, int, tuple[int, ...]]] = {}
    for used in product(*(range(nodes[size] + 1) for size in sizes)):
        options: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
        for index, size in enumerate(sizes):
            if used[index]:
                full, fill, order = best[(*used[:index], used[index] - 1, *used[index + 1 :])]
                closes = fill + size >= target
                options.append((full + closes, 0 if closes else fill + size, (*order, size)))
        best[used] = max(options)
    return best[tuple(nodes.values())][2]


def _greedy_order(nodes: Counter[int], target: int) -> tuple[int, ...]:
    """Take the smallest node that completes the open group, or else the largest."""
    left, order, fill = sorted(nodes.elements()), [], 0
    while left:
        size = next((size for size in left if fill + size >= target), left[-1])
        left.remove(size)
        order.append(size)
        fill = fill + size if fill + size < target else 0
    return tuple(order)


def apportion(sizes: Sequence[int], workers: int) -> list[int]:
    """Give each node a worker, then each further worker to the node where it would be largest."""
    counts = [1] * len(sizes)
    queue = [(-size / 2, index) for index, size in enumerate(sizes)]
    heapq.heapify(queue)
    for _ in range(workers - len(sizes)):
        _, index = heapq.heappop(queue)
        counts[index] += 1
        heapq.heappush(queue, (-sizes[index] / (counts[index] + 1), index))
    return counts


def split_evenly(total: int, parts: int) -> list[int]:
    """Return sizes that differ by one at most, the larger first."""
    size, extra = divmod(total, parts)
    return [size + 1] * extra + [size] * (parts - extra)


def deal(total: int, ceilings: Sequence[int]) -> list[int]:
    """Give everyone one, then deal out the rest of `total` in turn, up to each ceiling."""
    level = max(1, largest(max(ceilings), lambda level: sum(min(level, top) for top in ceilings) <= total))
    hands = [min(level, top) for top in ceilings]
    left = total - sum(hands)
    for index, top in enumerate(ceilings):
        if left > 0 and hands[index] < top:
            hands[index] += 1
            left -= 1
    return hands


def even_counts(sizes: Sequence[int]) -> list[int]:
    """List the worker counts that use every core and give all workers the same size."""
    total = sum(sizes)
    within = [total // size for size in range(1, min(sizes) + 1) if not any(node % size for node in sizes)]
    across = [count for count in range(1, len(sizes)) if len(set(sizes)) == 1 and not len(sizes) % count]
    return sorted({1, *within, *across})
