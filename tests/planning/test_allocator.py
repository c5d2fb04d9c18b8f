import pytest

from cpulaunch.core.cpuset import CpuSet, NodeSet, RankSet
from cpulaunch.core.model import Request
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate
from tests.support.machines import machine, sockets, with_kinds

TWO_SOCKETS = machine()  # node 0 is 0-3,8-11 and node 1 is 4-7,12-15
HYBRID = machine((6,), adjacent=True, efficient=8)
CHIPLETS = machine((12,), smt=1, l3=3)
PHONE = with_kinds(1, 4, 3)
LOW_POWER = with_kinds(6, 8, 2, efficient=2)
POD = machine(allowed="0-1,8-9")


def masks(plan):
    return " ".join(str(worker.cpus) for worker in plan.workers)


def codes(plan):
    return [note.code for note in plan.notes]


@pytest.mark.parametrize(
    ("host", "asked", "expected", "notes"),
    [
        (TWO_SOCKETS, Request(), "0-7", []),
        (TWO_SOCKETS, Request(2), "0-3 4-7", []),
        (TWO_SOCKETS, Request(3), "0-1 2-3 4-7", ["uneven"]),
        (TWO_SOCKETS, Request(3, remainder="idle"), "0-1 2-3 4-5", ["spare-cores"]),
        (TWO_SOCKETS, Request(2, use_logical_cores=True), "0-3,8-11 4-7,12-15", []),
        (TWO_SOCKETS, Request(None, 3), "0-2 4-6", ["spare-cores"]),
        (machine((6, 2), smt=1), Request(one_per_node=True), "0-5 6-7", ["uneven"]),
        (TWO_SOCKETS, Request(1, 6), "0-5", []),
        (TWO_SOCKETS, Request(2, 2), "0-1 2-3", []),
        (TWO_SOCKETS, Request(2, 2, strategy="scatter"), "0-1 4-5", []),
        (TWO_SOCKETS, Request(2, 2, use_logical_cores=True), "0-1,8-9 2-3,10-11", []),
        (TWO_SOCKETS, Request(2, reserve_cores=2), "0-2 4-6", []),
        (TWO_SOCKETS, Request(2, node_ids=NodeSet({1})), "4-5 6-7", []),
        (TWO_SOCKETS, Request(2, core_list=CpuSet.parse("0-1,8-9")), "0,8 1,9", []),
        (TWO_SOCKETS, Request(None, 2, core_list=CpuSet.parse("0-1,8-9")), "0,8 1,9", []),
        (TWO_SOCKETS, Request(one_per_node=True), "0-3 4-7", []),
        (TWO_SOCKETS, Request(cross_nodes=False), "0-3", ["spare-cores"]),
        (machine(adjacent=True), Request(2), "0,2,4,6 8,10,12,14", []),
        (machine(allowed="12-15"), Request(2), "12-13 14-15", []),
        (machine(allowed="2-5,10-11"), Request(2), "2-3 4-5", []),
        (machine((5,), smt=1), Request(2), "0-2 3-4", []),
        (machine((16, 1), smt=1), Request(2), "0-7 8-15", ["spare-cores"]),
        (machine((2, 2, 2, 2), smt=1), Request(2), "0-3 4-7", []),
        (machine((3, 3, 2, 2, 2), smt=1), Request(2), "0-5 6-11", []),
        (machine((16, 5, 5, 1), smt=1), Request(3), "0-7 8-15 16-26", ["uneven"]),
        (CHIPLETS, Request(4), "0-2 3-5 6-8 9-11", []),
        (CHIPLETS, Request(8), "0-1 2 3-4 5 6-7 8 9-10 11", []),
        (CHIPLETS, Request(4, 2), "0-1 3-4 6-7 9-10", []),
        (HYBRID, Request(2), "0,2,4 6,8,10", ["efficiency-idle"]),
        (HYBRID, Request(1, use_e_cores=True), "0,2,4,6,8,10,12-19", []),
        (HYBRID, Request(use_e_cores=True, cross_nodes=False), "0,2,4,6,8,10,12-19", []),
        (HYBRID, Request(use_e_cores=True, one_per_node=True), "0,2,4,6,8,10,12-19", []),
        (HYBRID, Request(core_list=HYBRID.online), "0-19", []),
        (HYBRID, Request(core_list=CpuSet.parse("0,19")), "0,19", []),
        (HYBRID, Request(None, 20, core_list=HYBRID.online), "0-19", []),
        (HYBRID, Request(1, 10, use_e_cores=True), "0,2,4,6,8,10,12-15", []),
        (HYBRID, Request(1, 2, use_e_cores=True), "0,2", ["efficiency-idle"]),
        (PHONE, Request(2), "0-2 3-4", ["efficiency-idle"]),
        (PHONE, Request(2, use_e_cores=True), "0-4 5-7", ["uneven"]),
        (PHONE, Request(3, use_e_cores=True), "0 1-4 5-7", ["uneven"]),
        (PHONE, Request(5, use_e_cores=True), "0 1-2 3-4 5-6 7", ["uneven"]),
        (PHONE, Request(3, 2, use_e_cores=True), "1-2 3-4 5-6", []),
        (PHONE, Request(1, 5, use_e_cores=True), "0-4", ["efficiency-idle"]),
        (LOW_POWER, Request(2, use_e_cores=True), "0-5 6-15", ["uneven"]),
        (LOW_POWER, Request(3, core_list=LOW_POWER.online), "0-5 6-13 14-15", ["uneven"]),
        (sockets((2,) * 4, (2,) * 4), Request(3), "0-3 4-7 8-15", ["uneven"]),
        (sockets((2,) * 3, (2,) * 3), Request(4), "0-3 4-5 6-9 10-11", ["uneven"]),
        (sockets((2,) * 3, (2,) * 3), Request(3), "0-3 4-7 8-11", []),  # Otherwise a worker would be half the size.
        (sockets((2,) * 3, (2,) * 3), Request(2, 4), "0-3 6-9", []),
        (sockets((8, 8), (7, 7)), Request(2), "0-15 16-29", ["uneven"]),
        (sockets(*[(1, 1)] * 4), Request(3), "0-1,6-7 2-3 4-5", ["uneven"]),
        (HYBRID, Request(2, use_e_cores=True), "0,2,4,6,8,10 12-19", ["uneven"]),
        (HYBRID, Request(7), "0,2 4,6 8,10 12-13 14-15 16-17 18-19", ["efficiency-used"]),
        (HYBRID, Request(2, 4), "0,2,4,6 12-15", ["efficiency-used"]),
        (POD, Request(4), "0 8 1 9", ["shared-cores"]),
        (POD, Request(6), "0 8 0 1 9 1", ["shared-cpus"]),
    ],
)
def test_placement(host, asked, expected, notes):
    plan = allocate(host, asked)
    assert (masks(plan), codes(plan)) == (expected, notes)
    assert [worker.threads for worker in plan.workers] == [len(worker.cpus) for worker in plan.workers]


@pytest.mark.parametrize(
    ("quota", "asked", "threads", "notes"),
    [
        (4.0, Request(2), [2, 2], ["quota"]),
        (5.9, Request(2), [3, 2], ["quota"]),
        (5.9, Request(2, remainder="idle"), [2, 2], ["quota"]),
        (0.5, Request(), [1], ["quota"]),
        (1.5, Request(4), [1, 1, 1, 1], ["over-quota"]),
        (8.0, Request(None, 2), [2, 2, 2, 2], ["quota"]),
        (4.0, Request(2, threads=3), [3, 3], ["over-quota"]),
    ],
)
def test_a_quota_limits_threads_and_leaves_masks_wide(quota, asked, threads, notes):
    plan = allocate(machine((10, 10), quota=quota), asked)
    assert ([worker.threads for worker in plan.workers], codes(plan)) == (threads, notes)
    assert {len(worker.cpus) for worker in plan.workers} == {40 // len(threads)}


@pytest.mark.parametrize(("quota", "expected"), [(2.5, "0-7"), (4, "0-4 5-7"), (6, "0-2 3-4 5-7")])
def test_under_a_quota_kinds_are_joined_so_that_each_worker_has_its_threads(quota, expected):
    plan = allocate(PHONE._replace(quota=quota), Request(None, 2, use_e_cores=True))
    assert (masks(plan), {worker.threads for worker in plan.workers}) == (expected, {2})


def test_a_worker_takes_the_nodes_that_are_nearest_to_each_other():
    rows = [10, 30, 20, 30], [30, 10, 30, 20], [20, 30, 10, 30], [30, 20, 30, 10]
    host = machine((2, 2, 2, 2), smt=1, distances={node: dict(enumerate(row)) for node, row in enumerate(rows)})
    assert masks(allocate(host, Request(2))) == "0-1,4-5 2-3,6-7"


def test_uneven_sizes_name_the_nearest_even_counts():
    (note,) = allocate(machine((16, 16)), Request(3)).notes
    assert note.hint == "--ninstances 2 or 4 fits evenly"


def test_a_node_without_memory_uses_the_nearest():
    host = machine((2, 2, 2), memory_nodes=NodeSet({0, 1}), nearest_memory={2: NodeSet({1})})
    plan = allocate(host, Request(3))
    assert [str(worker.memory_nodes) for worker in plan.workers] == ["0", "1", "1"]
    assert codes(plan) == ["remote-memory"]


def test_every_idle_cpu_has_a_reason():
    plan = allocate(TWO_SOCKETS, Request(1, 2, node_ids=NodeSet({0}), reserve_cores=1))
    reasons = {reason: str(cpus) for reason, cpus in plan.idle_reasons.items()}
    assert reasons == {"not-selected": "4-7,12-15", "reserved": "3,11", "sibling": "8-9", "spare": "2,10"}


@pytest.mark.parametrize(
    ("host", "asked", "fragment"),
    [
        (TWO_SOCKETS, Request(3, 3), "--ninstances 2 or --ncores-per-instance 2 fits"),
        (TWO_SOCKETS, Request(None, 9), "--ncores-per-instance 8 fits"),
        (TWO_SOCKETS, Request(9, 1), "--ninstances 8 fits"),
        (machine(quota=3.0), Request(2, 2), "--ninstances 1 or --ncores-per-instance 1 fits"),
        (TWO_SOCKETS, Request(9, strict=True), "--ninstances 8 or fewer"),
        (TWO_SOCKETS, Request(reserve_cores=8), "at most 7"),
        (TWO_SOCKETS, Request(2, ranks=RankSet({2})), "from 0 to 1"),
        (TWO_SOCKETS, Request(4097), "4,096"),
        (POD, Request(core_list=CpuSet({2})), "choose among 0-1,8-9"),
        (POD, Request(node_ids=NodeSet({1})), "choose among 0"),
    ],
)
def test_a_refusal_names_what_fits(host, asked, fragment):
    with pytest.raises(UsageError) as refusal:
        allocate(host, asked)
    assert fragment in refusal.value.hint


def test_a_size_that_fits_only_by_mixing_kinds_gets_a_note():
    assert "kinds-mixed" in codes(allocate(HYBRID, Request(2, 7, use_e_cores=True)))
