"""The allocator's rules and the parsers' promise, over generated input."""

import re
import tempfile
from collections import Counter
from itertools import product
from math import floor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpulaunch.core.cpuset import CpuSet, NodeSet
from cpulaunch.core.model import Request
from cpulaunch.errors import CpulaunchError, LimitError, UsageError
from cpulaunch.host.machine import read_machine
from cpulaunch.host.sysroot import Sysroot
from cpulaunch.planning import outer_launcher
from cpulaunch.planning.allocator import allocate
from tests.support import machines

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@st.composite
def hosts(draw, hybrid=True, quota=True):
    sizes = draw(st.lists(st.integers(1, 10), min_size=1, max_size=5))
    host = machines.machine(
        sizes,
        smt=draw(st.sampled_from([1, 2, 4])),
        l3=draw(st.none() | st.integers(1, 5)),
        adjacent=draw(st.booleans()),
        efficient=draw(st.sampled_from([0, 0, 4])) if hybrid else 0,
    )
    return host._replace(
        allowed=draw(st.just(host.online) | st.sets(st.sampled_from(list(host.online)), min_size=1).map(CpuSet)),
        memory_nodes=NodeSet(draw(st.sets(st.sampled_from(list(host.nodes)), min_size=1))),
        quota=draw(st.none() | st.floats(0.1, 40)) if quota else None,
    )


requests = st.builds(
    lambda **fields: Request(**fields),  # Given the class, hypothesis would invent the other fields too.
    ninstances=st.none() | st.integers(1, 6) | st.integers(1, 70),
    ncores_per_instance=st.none() | st.integers(1, 6),
    use_logical_cores=st.booleans(),
    use_e_cores=st.booleans(),
    reserve_cores=st.sampled_from([0, 0, 1, 3]),
    remainder=st.sampled_from(["spread", "idle"]),
    strategy=st.sampled_from(["close", "scatter"]),
)


def cores_in(host, cpus):
    return {core for core in host.cores if core & cpus}


def node_sizes(host):
    sizes = [len(cores_in(host, cpus & host.allowed)) for cpus in host.nodes.values()]
    return [size for size in sizes if size > 0]


def shares_inside_nodes(host, size):
    """Count the workers of `size` cores that fit without crossing a node or mixing kinds of core."""
    count = 0
    for cpus in host.nodes.values():
        allowed = cpus & host.allowed
        for one_kind in allowed - host.efficiency, allowed & host.efficiency:
            count += len(cores_in(host, one_kind)) // size
    return count


@settings(seeded, max_examples=600)
@given(hosts(), requests)
def test_every_plan_keeps_the_rules(host, request):
    try:
        plan = allocate(host, request)
    except UsageError as refusal:
        assert refusal.hint
        assert request.ncores_per_instance or request.reserve_cores
        return
    workers = plan.workers
    used = Counter(cpu for worker in workers for cpu in worker.cpus)
    assert plan == allocate(host, request)
    assert [worker.rank for worker in workers] == list(range(request.ninstances or len(workers)))
    assert used.keys() | plan.idle == host.allowed
    assert plan.idle.isdisjoint(used)
    for worker in workers:
        assert 1 <= worker.threads <= len(worker.cpus)
        assert worker.memory_nodes
        assert worker.memory_nodes <= host.memory_nodes
        if not request.use_e_cores or (len(workers) > 1 and request.ncores_per_instance is None):
            assert worker.cpus <= host.efficiency or worker.cpus.isdisjoint(host.efficiency)
        if len(workers) >= len(node_sizes(host)):
            assert any(worker.cpus <= cpus for cpus in host.nodes.values())
        if host.quota is None:
            assert worker.threads == len(worker.cpus)
            assert request.use_logical_cores or len(cores_in(host, worker.cpus)) == len(worker.cpus)
            assert request.ncores_per_instance in (None, len(cores_in(host, worker.cpus)))
    if len(workers) <= len(cores_in(host, host.allowed)) - request.reserve_cores:
        assert max(Counter(core for worker in workers for core in cores_in(host, worker.cpus)).values()) == 1
    else:
        assert any(note.warning for note in plan.notes)
        assert max(used.values()) - min(used.values()) <= 1
    if host.quota is not None:
        assert sum(worker.threads for worker in workers) <= max(len(workers), floor(host.quota))


@seeded
@given(hosts(hybrid=False, quota=False), st.integers(1, 12))
def test_the_smallest_worker_is_as_large_as_can_be(host, count):
    sizes = node_sizes(host)
    count = min(count, sum(sizes))
    workers = allocate(host, Request(count)).workers
    best = max(size for size in range(1, max(sizes) + 1) if sum(node // size for node in sizes) >= count)
    if count < len(sizes):
        # Try every way to give each whole node to one worker.
        for owners in product(range(count), repeat=len(sizes)):
            share_sizes = [0] * count
            for size, owner in zip(sizes, owners, strict=True):
                share_sizes[owner] += size
            best = max(best, min(share_sizes))
    assert min(len(worker.cpus) for worker in workers) >= best
    if count >= len(sizes):
        for cpus in host.nodes.values():
            if here := [len(worker.cpus) for worker in workers if worker.cpus <= cpus]:
                assert sum(here) == len(cores_in(host, cpus & host.allowed))
                assert max(here) - min(here) <= 1


@seeded
@given(hosts(hybrid=False), st.integers(1, 8))
def test_a_quota_is_used_in_full_on_wide_masks(host, count):
    cores = len(cores_in(host, host.allowed))
    host = host._replace(quota=min(host.quota or 1.5, cores - 0.5))
    plan = allocate(host, Request(count))
    assert "sibling" not in plan.idle_reasons or count > cores
    room = sum(len(cores_in(host, worker.cpus)) for worker in plan.workers)
    assert sum(worker.threads for worker in plan.workers) == max(count, min(room, floor(host.quota)))


@seeded
@given(hosts(quota=False), st.integers(1, 3), st.integers(1, 8))
def test_scaling_up_with_a_fixed_size_moves_nobody(host, size, count):
    fit_inside_nodes = count + 1 <= shares_inside_nodes(host, size)
    may_cross_nodes = count + 1 < len(node_sizes(host))
    if fit_inside_nodes:
        larger = allocate(host, Request(count + 1, size)).workers
        assert len(larger) == count + 1
        if not may_cross_nodes and not host.efficiency:
            assert allocate(host, Request(count, size)).workers == larger[:-1]
    elif not may_cross_nodes:
        with pytest.raises(UsageError, match="cannot fit"):
            allocate(host, Request(count + 1, size))


@seeded
@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.integers(1, 3), st.integers(1, 24), st.booleans())
def test_asked_for_kinds_are_all_used_and_mixed_only_by_too_few_workers(sizes, efficient, count, by_list):
    host = machines.with_kinds(*sizes, efficient=min(efficient, len(sizes) - 1))
    request = Request(count, core_list=host.online) if by_list else Request(count, use_e_cores=True)
    plan = allocate(host, request)
    assert not plan.idle
    if count >= len(sizes):
        assert all(any(worker.cpus <= kind for kind in host.kinds) for worker in plan.workers)


def spanning(host, workers):
    return sum(not any(worker.cpus <= socket for socket in host.packages) for worker in workers)


@seeded
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=2, max_size=3), st.integers(2, 4))
def test_no_worker_spans_sockets_if_equally_large_ones_need_not(sockets, count):
    host = machines.sockets(*sockets)
    workers = allocate(host, Request(count)).workers
    ignoring_sockets = allocate(host._replace(packages=None), Request(count)).workers
    best = min(len(worker.cpus) for worker in ignoring_sockets)
    assert min(len(worker.cpus) for worker in workers) >= 0.8 * best
    assert spanning(host, workers) <= spanning(host, ignoring_sockets)

    def most_workers(nodes):
        """Try every way to give each whole node to one worker."""
        counts = [0]
        for owners in product(range(len(nodes)), repeat=len(nodes)):
            sizes = Counter()
            for size, owner in zip(nodes, owners, strict=True):
                sizes[owner] += size
            if min(sizes.values()) >= best:
                counts.append(len(sizes))
        return max(counts)

    room = [most_workers(nodes) for nodes in sockets]
    if min(room) > 0 and len(sockets) <= count <= sum(room):
        assert spanning(host, workers) == 0


@seeded
@given(hosts(), requests, st.sets(st.integers(0, 30), min_size=1))
def test_threads_on_isolated_cpus_get_a_warning_whose_remedies_work(host, request, isolated):
    host = host._replace(isolated=host.online & isolated)
    try:
        plan = allocate(host, request)
    except UsageError:
        return
    notes = [note for note in plan.notes if note.code == "isolated-cpus"]
    assert len(notes) == any(worker.threads > 1 and worker.cpus & host.isolated for worker in plan.workers)
    for remedy in notes[0].hint.split(", or ") if notes else ():
        changes = {}
        for flag, value in re.findall(r"--([a-z-]+) (\S+)", remedy):
            changes[flag.replace("-", "_")] = CpuSet.parse(value) if flag == "core-list" else int(value)
        workers = allocate(host, request._replace(**changes)).workers
        assert all(worker.threads == 1 or worker.cpus.isdisjoint(host.isolated) for worker in workers)


@seeded
@given(st.sets(st.integers(0, 8191)))
def test_lists_survive_printing(ids):
    assert CpuSet.parse(str(CpuSet(ids))) == ids


near_misses = st.text("0123456789abf,-: \n\0/x()", max_size=24) | st.text(max_size=12)


# Random text is almost never a valid list, so some is put together from the pieces of one.
pieces = st.sampled_from(["0", "2", "16", "ff", "8192", "-3", ",4", ":2", "(x2)", ",", " "])
parser_inputs = near_misses | st.lists(pieces, min_size=1, max_size=3).map("".join)


def check_cpu_list(text):
    assert all(0 <= cpu < 8192 for cpu in CpuSet.parse(text))


def check_cpu_mask(text):
    assert all(0 <= cpu < 8192 for cpu in CpuSet.parse_mask(text))


def check_slurm_tasks(text, node="0"):
    found = outer_launcher.detect({"SLURM_LOCALID": "1", "SLURM_NODEID": node, "SLURM_STEP_TASKS_PER_NODE": text})
    assert found is None or found.rank < found.size


def check_slurm_node(text):
    check_slurm_tasks("2(x3),4(x9000)", node=text)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_cpu_list, check_cpu_mask, check_slurm_tasks, check_slurm_node])
def test_text_parsers_raise_only_the_projects_errors(check):
    accepted = []
    refused = []

    @seeded
    @given(parser_inputs)
    def try_text(text):
        try:
            check(text)
        except CpulaunchError:
            refused.append(text)
        else:
            accepted.append(text)

    try_text()
    # Otherwise a parser that refuses everything, or nothing, would pass.
    assert len(accepted) >= 5
    assert len(refused) >= 5


TREE = (
    machines.files(machines.machine((1, 1)))
    | machines.cgroup_v2(cpu_max="150000 100000", cpuset_cpus_effective="0-2", cpuset_mems_effective="0")
    | {
        "proc/self/status": "Cpus_allowed_list:\t0-3",
        "proc/cpuinfo": "processor: 0\ncore id: 0",
        f"{machines.NODE}/node1/distance": "20 10",
        f"{machines.CPU}/isolated": "1",
        f"{machines.CPU}/cpu0/cpu_capacity": "1024",
        f"{machines.CPU}/cpu1/cpu_capacity": "512",
    }
)
lead_ins = st.sampled_from(["", "", "0::/", "Cpus_allowed_list: ", "Mems_allowed: ", "processor: ", "1 1 1 / /"])
garbage = st.none() | st.binary(max_size=16) | st.tuples(lead_ins, near_misses).map("".join)


@pytest.mark.slow
def test_garbled_system_files_give_a_plan_or_the_projects_error():
    planned = []
    refused = []

    @seeded
    @given(st.dictionaries(st.sampled_from(sorted(TREE)), garbage, min_size=1, max_size=10))
    def try_damage(damage):
        with tempfile.TemporaryDirectory() as folder:
            root = Sysroot(str(machines.write(Path(folder), TREE, damage)))
            try:
                host = read_machine(root)
            except LimitError:
                # Any other garbage gives way to the next source, and ten files cannot hide every CPU.
                refused.append(damage)
                return
        assert sorted(cpu for core in host.cores for cpu in core) == list(host.online)
        assert all(worker.cpus <= host.allowed <= host.online for worker in allocate(host, Request(3)).workers)
        planned.append(damage)

    try_damage()
    # Garbage is rarely a number past the limit.
    assert len(planned) > 4 * len(refused)
