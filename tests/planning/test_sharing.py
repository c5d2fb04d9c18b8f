"""The allocator beside other launches."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch.core.cpuset import CpuSet, NodeSet, RankSet
from cpulaunch.core.model import Claim, Request
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate, has_wide_masks
from cpulaunch.planning.sharing import OVERLAP, may_move, redirected
from tests.planning.test_properties import cores_in, hosts, requests, seeded, shares_inside_nodes
from tests.support.machines import machine

TWO_NODES = machine([4, 4], smt=2)  # Siblings are N and N+8.


def claims(*lists):
    return [Claim(CpuSet.parse(cpus), 100 + index, "python other.py") for index, cpus in enumerate(lists)]


def part(count, size, **more):
    return Request(ninstances=count, ncores_per_instance=size, **more)


def outcome(plan):
    return " ".join(str(worker.cpus) for worker in plan.workers), any(note.code == OVERLAP for note in plan.notes)


@pytest.mark.parametrize(
    ("host", "asked", "held", "masks", "warns"),
    [
        (TWO_NODES, part(1, 1), ["0"], "1", False),
        (TWO_NODES, part(1, 1), ["8"], "1", False),
        (TWO_NODES, part(2, 2), ["0-3"], "4-5 6-7", False),
        (TWO_NODES, part(2, 2), ["0,3"], "1-2 4-5", False),
        (TWO_NODES, part(1, 2), ["0-2", "5-7"], "0,3", True),
        (TWO_NODES, part(2, 1), ["0-6", "0-3"], "7 4", True),
        (TWO_NODES, part(1, 6), ["0-1"], "2-7", False),
        (TWO_NODES, part(1, 1, node_ids=NodeSet({1})), ["4"], "5", False),
        (TWO_NODES, part(1, 1, use_logical_cores=True), ["0"], "1,9", False),
        (TWO_NODES, Request(ninstances=2), ["0"], "0-3 4-7", True),
        (TWO_NODES, Request(ncores_per_instance=4), ["0"], "0-3 4-7", True),
        (TWO_NODES, part(1, 1, core_list=CpuSet({0, 1})), ["0"], "0", True),
        (TWO_NODES, part(2, 1, ranks=RankSet({1})), ["0"], "0 1", False),
        (TWO_NODES._replace(quota=2.0), part(1, 1), ["0"], "0-15", False),
        (machine([8], smt=1, l3=4), part(1, 3), ["0-1"], "4-6", False),
        (machine([32], smt=1, l3=8), part(1, 16), ["0-3"], "8-23", False),
    ],
)
def test_examples(host, asked, held, masks, warns):
    assert outcome(allocate(host, asked, claims(*held))) == (masks, warns)


def torchserve(host, models, **options):
    """Start each model's workers as TorchServe does, and return their masks."""
    held = []
    for count in models:
        for rank in range(count):
            place = {"ninstances": count, "ranks": RankSet({rank})} if count > 1 else {}
            request = redirected(Request(**place, **options))
            (worker,) = (one for one in allocate(host, request, held).workers if request.starts(one.rank))
            held.append(Claim(worker.cpus))
    return [claim.cpus for claim in held]


LOGICAL = {"use_logical_cores": True, "siblings_count_as_cores": True}


@pytest.mark.parametrize(
    ("models", "size", "options", "masks"),
    [
        ([1, 1], 4, {}, "0-3 4-7"),
        ([2, 2], 2, {}, "0-1 2-3 4-5 6-7"),
        ([1, 3], 2, {}, "0-1 2-3 4-5 6-7"),
        ([2, 1], 4, LOGICAL, "0-1,8-9 2-3,10-11 4-5,12-13"),
        ([2, 2], 1, {"core_list": CpuSet({2, 3, 10, 11})}, "2 3 10 11"),
    ],
)
def test_torchserves_models_keep_apart(models, size, options, masks):
    assert " ".join(map(str, torchserve(TWO_NODES, models, ncores_per_instance=size, **options))) == masks


@seeded
@given(hosts(quota=False), st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(1, 3))
def test_torchserves_first_model_gets_its_plan_and_later_ones_what_is_free(host, models, size):
    while sum(models) > shares_inside_nodes(host, size):
        models = models[:-1]
    masks = torchserve(host, models, ncores_per_instance=size)
    assert len({core for mask in masks for core in cores_in(host, mask)}) == size * sum(models)
    if models:
        assert masks[: models[0]] == [worker.cpus for worker in allocate(host, part(models[0], size)).workers]


def test_without_a_size_torchserves_second_model_gets_the_remedy():
    (note,) = allocate(TWO_NODES, redirected(Request()), claims("0-7")).notes
    assert (note.warning, "--ncores-per-instance in cpu_launcher_args" in note.hint) == (True, True)


def test_a_free_efficiency_core_beats_a_taken_fast_one():
    host = machine([4], smt=1, efficient=4)
    plan = allocate(host, part(1, 2), [Claim(host.online - host.efficiency)])
    assert plan.workers[0].cpus < host.efficiency
    assert [note.code for note in plan.notes] == ["efficiency-used"]


def test_running_workers_stay_when_their_neighbour_has_gone():
    assert outcome(allocate(TWO_NODES, part(3, 2), staying=[CpuSet({4, 5})])) == ("4-5 2-3 6-7", False)


def test_strict_lets_a_launch_keep_what_a_later_one_shares():
    staying = [CpuSet({0}), CpuSet({1})]
    assert outcome(allocate(TWO_NODES, part(1, 1, strict=True), claims("0-7"), staying)) == ("0", False)


def test_strict_names_the_other_launch():
    with pytest.raises(UsageError, match=r"CPUs 0 are shared with launch 100;"):
        allocate(TWO_NODES, part(1, 1, strict=True), claims("0-7"))


@st.composite
def crowded_hosts(draw):
    host = draw(hosts())
    cpus = st.sets(st.sampled_from(list(host.online)), min_size=1).map(CpuSet)
    return host, [Claim(one) for one in draw(st.lists(cpus, max_size=3))]


def nodes_of(host, cpus):
    return {node for node, members in host.nodes.items() if members & cpus}


@seeded
@given(crowded_hosts(), requests, st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_claims_change_the_cores_and_none_of_the_rules(crowded, request, count, size, asks_for_a_part):
    host, held = crowded
    if asks_for_a_part:
        request = request._replace(ninstances=count, ncores_per_instance=size)
    try:
        alone = allocate(host, request)
    except UsageError:
        with pytest.raises(UsageError):
            allocate(host, request, held)
        return
    plan = allocate(host, request, held)
    assert plan == allocate(host, request, held)
    holders = Counter(core for claim in held for core in cores_in(host, claim.cpus))

    def crowding(workers):
        return sum(holders[core] for worker in workers for core in cores_in(host, worker.cpus))

    roams = has_wide_masks(host, request)
    assert outcome(plan)[1] == (crowding(plan.workers) > 0 and not roams)
    if roams or not may_move(request) or not crowding(alone.workers):
        assert plan.workers == alone.workers
        return
    assert crowding(plan.workers) <= crowding(alone.workers)
    used = Counter(core for worker in plan.workers for core in cores_in(host, worker.cpus))
    assert (set(used.values()), len(used)) == ({1}, request.ninstances * request.ncores_per_instance)
    assert {cpu for worker in plan.workers for cpu in worker.cpus} | plan.idle == host.allowed
    assert plan.idle_reasons.get("reserved") == alone.idle_reasons.get("reserved")
    for worker, usual in zip(plan.workers, alone.workers, strict=True):
        assert len(nodes_of(host, worker.cpus)) == 1 or len(nodes_of(host, usual.cpus)) > 1
        assert worker.threads == len(worker.cpus)
        assert worker.memory_nodes >= nodes_of(host, worker.cpus) & host.memory_nodes
        if not request.use_e_cores:
            assert worker.cpus <= host.efficiency or worker.cpus.isdisjoint(host.efficiency)


@seeded
@given(hosts(quota=False), st.lists(st.integers(1, 3), min_size=2, max_size=6), st.integers(1, 3))
def test_launches_in_turn_are_disjoint_while_one_launch_of_them_all_would_fit_inside_nodes(host, counts, size):
    while sum(counts) > shares_inside_nodes(host, size):
        counts = counts[:-1]
    held = []
    for count in counts:
        plan = allocate(host, part(count, size), held)
        assert not outcome(plan)[1]
        held.append(Claim(host.allowed - plan.idle))
    assert sum(len(cores_in(host, claim.cpus)) for claim in held) == size * sum(counts)
