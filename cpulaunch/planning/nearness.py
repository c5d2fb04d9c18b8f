"""Where workers take several nodes each, choose nodes that are near each other.

The examples name whole nodes by letter, and write a worker's nodes as `ab`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, groupby, product

from cpulaunch.planning import packing
from cpulaunch.planning.cores import Core, Node, Share, by_node

Distances = Mapping[int, Mapping[int, int]]
Divide = Callable[[list[Node], int], list[Share]]  # makes so many shares of these nodes, whatever their sockets

# Traffic between sockets slows all of a worker's threads, so the smallest worker may shrink this far to avoid it.
_LEAST_FRACTION_KEPT = 0.8
# The search for nearer nodes tries every pair of them again and again.
_MOST_NODES_TO_EXCHANGE = 64


def by_socket(nodes: Sequence[Node]) -> list[list[Node]]:
    """Split sorted nodes where the socket changes."""
    return [list(run) for _, run in groupby(nodes, lambda node: node[0].socket)]


def socket_count(share: Share) -> int:
    return len({core.socket for core in share})


def shares_along_sockets(nodes: list[Node], count: int, divide: Divide) -> list[Share]:
    """Make `count` shares, as few as can be on several sockets, and leave no more cores idle than `divide` does.

    Sockets abcd and efgh give 3 workers ab, cd and efgh, where `divide` gives abc, def and gh.
    """
    largest = divide(nodes, count)
    sockets = by_socket(nodes)
    if len(sockets) == len(nodes) or all(socket_count(share) == 1 for share in largest):
        return largest
    smallest_share = min(map(len, largest))
    candidates = [largest]
    for shares in _other_divisions(sockets, count, smallest_share, divide):
        large_enough = min(map(len, shares)) >= _LEAST_FRACTION_KEPT * smallest_share
        if large_enough and sum(map(len, shares)) >= sum(map(len, largest)):
            candidates.append(sorted(shares))
    return min(candidates, key=_socket_cost)


def _socket_cost(shares: list[Share]) -> tuple[int, int, int]:
    """Return a sort key: fewer workers on several sockets, then a larger smallest worker, then fewer sockets each."""
    counts = [socket_count(share) for share in shares]
    return sum(count > 1 for count in counts), -min(map(len, shares)), sum(counts)


def _other_divisions(
    sockets: list[list[Node]], count: int, smallest_share: int, divide: Divide
) -> Iterator[list[Share]]:
    def fits_inside(size: int) -> bool:
        return sum(_capacity(socket, size) for socket in sockets) >= count

    size_inside = packing.largest_fitting(smallest_share, fits_inside)
    yield _shares_inside_sockets(sockets, count, size_inside, divide)
    if size_inside < smallest_share and (shares := _shares_inside_then_across(sockets, count, smallest_share, divide)):
        yield shares
    if count < len(sockets):
        shares = divide([_cores_of(socket) for socket in sockets], count)
        # Taking a socket for one node, `divide` would cut it without regard to its real nodes.
        owners = Counter(socket for share in shares for socket in {core.socket for core in share})
        if max(owners.values()) == 1:
            yield shares


def _capacity(socket: list[Node], size: int) -> int:
    return packing.worker_capacity([len(node) for node in socket], size, cross=True)


def _cores_of(nodes: Sequence[Node]) -> list[Core]:
    return [core for node in nodes for core in node]


def _shares_inside_sockets(sockets: list[list[Node]], count: int, size: int, divide: Divide) -> list[Share]:
    """Divide each socket on its own, into shares of at least `size`. One that gets no worker joins a share whole.

    Sockets ab, cd, ef and gh give 3 workers abgh, cd and ef.
    """
    totals = [len(_cores_of(socket)) for socket in sockets]
    capacities = [_capacity(socket, size) for socket in sockets]
    workers = [0] * len(sockets)
    for _ in range(count):
        with_room = [index for index, capacity in enumerate(capacities) if workers[index] < capacity]
        chosen = max(with_room, key=lambda index: (workers[index] == 0, totals[index] / (workers[index] + 1)))
        workers[chosen] += 1

    shares = []
    spare = []
    for socket, here in zip(sockets, workers, strict=True):
        if here:
            shares += divide(socket, here)
        else:
            spare.append(_cores_of(socket))
    if undivided := _alone_on_their_nodes(shares):
        for cores in sorted(spare, key=len, reverse=True):
            smallest = min(undivided, key=lambda index: len(shares[index]))
            shares[smallest] = sorted(shares[smallest] + cores)
    return shares


def _shares_inside_then_across(sockets: list[list[Node]], count: int, size: int, divide: Divide) -> list[Share]:
    """Fill each socket with shares of `size`, and make the others of the nodes left. Return none if too few are.

    Sockets abc and def give 3 workers ab, de and cf.
    """
    shares = []
    left = []
    for socket in sockets:
        for node in socket:
            if len(node) >= size:
                shares += divide([node], len(node) // size)
        joined, unused = joined_small_nodes(socket, size)
        shares += joined
        left += unused
    missing = count - len(shares)
    if len(_cores_of(left)) < missing:
        return []
    return shares + divide(left, missing)


def joined_small_nodes(nodes: Sequence[Node], size: int) -> tuple[list[Share], list[Node]]:
    """Join the nodes smaller than `size` into as many shares that reach it as can be, and return those left too."""
    left = [node for node in nodes if len(node) < size]
    shares = []
    for group in packing.groups_of_small_nodes([len(node) for node in left], size):
        cores = []
        for node_size in group:
            first = next(index for index, node in enumerate(left) if len(node) == node_size)
            cores += left.pop(first)
        shares.append(sorted(cores))
    return shares, left


def _alone_on_their_nodes(shares: Sequence[Share]) -> list[int]:
    """List the places of the shares that divide no node with another."""
    nodes_of = [{(core.kind, core.node) for core in share} for share in shares]
    owners = Counter(node for nodes in nodes_of for node in nodes)
    return [index for index, nodes in enumerate(nodes_of) if all(owners[node] == 1 for node in nodes)]


def with_nearer_nodes(shares: list[Share], distances: Distances | None) -> list[Share]:
    """Exchange nodes of one size and kind between workers for as long as that brings their nodes nearer.

    If a is nearer to c than to b, and b nearer to d than to a, then ab and cd become ac and bd.
    """
    if not distances or len(distances) > _MOST_NODES_TO_EXCHANGE:
        return shares
    groups = {index: by_node(shares[index]) for index in _alone_on_their_nodes(shares)}
    if all(len(nodes) == 1 for nodes in groups.values()):
        return shares
    if any(node[0].node not in distances for nodes in groups.values() for node in nodes):
        return shares
    improved = True
    while improved:
        improved = False
        for first, second in combinations(groups, 2):
            if nearer := _nearer_pair(groups[first], groups[second], distances):
                groups[first], groups[second] = nearer
                improved = True
    exchanged = list(shares)
    for index, nodes in groups.items():
        exchanged[index] = sorted(_cores_of(nodes))
    return sorted(exchanged)


def _nearer_pair(first: list[Node], second: list[Node], distances: Distances) -> tuple[list[Node], list[Node]] | None:
    """Return two workers' nodes after the first exchange that helps, or None if none does."""
    before = _spread((first, second), distances)
    for (one, given), (other, taken) in product(enumerate(first), enumerate(second)):
        if len(given) != len(taken) or given[0].kind != taken[0].kind:
            continue
        pair = [*first[:one], taken, *first[one + 1 :]], [*second[:other], given, *second[other + 1 :]]
        if _spread(pair, distances) < before:
            return pair
    return None


def _spread(groups: Sequence[list[Node]], distances: Distances) -> tuple[int, int, int]:
    """Count the workers on several sockets, the sockets that they touch, and the distances between their nodes."""
    sockets = [len({node[0].socket for node in nodes}) for nodes in groups]
    total = 0
    for nodes in groups:
        ids = [node[0].node for node in nodes]
        total += sum(distances[one][other] for one, other in product(ids, ids) if one != other)
    return sum(count > 1 for count in sockets), sum(sockets), total
