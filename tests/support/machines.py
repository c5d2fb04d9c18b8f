"""Synthetic machines, as values and as /proc and /sys trees."""

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Machine

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"
V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"


def machine(sizes=(4, 4), smt=2, l3=None, adjacent=False, efficient=0, allowed=None, **fields):
    """Nodes of `sizes` cores, and then `efficient` cores without SMT on the last node."""
    total = sum(sizes)
    cores = [CpuSet(n * smt + t if adjacent else n + t * total for t in range(smt)) for n in range(total)]
    cores += [CpuSet({total * smt + n}) for n in range(efficient)]
    nodes, caches, start = {}, [], 0
    for node, size in enumerate([*sizes[:-1], sizes[-1] + efficient]):
        here, start = cores[start : start + size], start + size
        nodes[node] = _joined(here)
        caches += [_joined(here[first : first + (l3 or size)]) for first in range(0, size, l3 or size)]
    online, slow = _joined(cores), _joined(cores[total:])
    defaults = {
        "allowed": CpuSet.parse(allowed) if allowed else online,
        "packages": tuple(nodes.values()),
        "memory_nodes": NodeSet(nodes),
        "kinds": (online - slow, slow) if slow else None,
    }
    return Machine(online, cores=tuple(cores), nodes=nodes, l3=tuple(caches), efficiency=slow, **defaults | fields)


def sockets(*node_sizes, **fields):
    """One socket for each tuple of node sizes, without SMT."""
    host = machine([size for socket in node_sizes for size in socket], smt=1, **fields)
    nodes = iter(host.nodes.values())
    return host._replace(packages=tuple(_joined([next(nodes) for _ in socket]) for socket in node_sizes))


def with_kinds(*counts, efficient=1):
    """One node without SMT that has so many cores of each kind, fastest first. The last kinds are efficiency cores."""
    host = machine((sum(counts),), smt=1)
    cpus = iter(host.online)
    kinds = tuple(CpuSet(next(cpus) for _ in range(count)) for count in counts)
    return host._replace(kinds=kinds, efficiency=_joined(kinds[-efficient:]))


def _joined(groups):
    return CpuSet(cpu for group in groups for cpu in group)


def files(described):
    """Return the sysfs files of a machine, by path."""
    tree = {f"{CPU}/online": described.online, f"{NODE}/has_memory": described.memory_nodes}
    for name, groups in (
        ("topology/thread_siblings_list", described.cores),
        ("topology/package_cpus_list", described.packages),
        ("cache/index3/shared_cpu_list", described.l3),
    ):
        tree |= {f"{CPU}/cpu{cpu}/{name}": group for group in groups for cpu in group}
    tree |= {f"{CPU}/cpu{cpu}/cache/index3/level": 3 for cpu in described.online}
    tree |= {f"{NODE}/node{node}/cpulist": cpus for node, cpus in described.nodes.items()}
    if described.isolated:
        tree[f"{CPU}/isolated"] = described.isolated
    return tree | ({"sys/devices/cpu_atom/cpus": described.efficiency} if described.efficiency else {})


def cgroup_v2(path="/job", **limits):
    """Return the files of a v2 cgroup. `cpu_max` stands for `cpu.max`."""
    tree = {"proc/self/cgroup": f"0::{path}", "proc/self/mountinfo": V2_MOUNT}
    return tree | {f"sys/fs/cgroup{path}/{name.replace('_', '.')}": text for name, text in limits.items()}


def write(root, *trees):
    """Write trees under `root`, later ones winning. A value of None leaves the file out."""
    for path, text in {path: text for tree in trees for path, text in tree.items()}.items():
        if text is not None:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())
    return root
