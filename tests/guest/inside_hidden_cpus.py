import os

import pytest

from tests.guest import native_checks
from tests.guest.cgroups import Cgroup
from tests.peers import native
from tests.support.running import UNPRIVILEGED, reports, run

FOLDER = os.environ.get("NATIVE_ONNX")


@pytest.mark.parametrize(("limit", "hidden"), native_checks.cases(in_ci="quota"))
def test_native_programs_on_onnx_runtime(limit, hidden):
    group = Cgroup("4-7") if limit == "cpuset" else Cgroup(quota=4)
    options = native_checks.options(hidden)
    result = run(*options, *native.both_onnx_programs(FOLDER), before=(*group.enter, *UNPRIVILEGED))
    assert result.returncode == 0, result.stderr
    native_checks.CHECKS[limit](result.stdout + result.stderr, hidden)


@pytest.mark.parametrize(
    ("options", "counts", "present", "after_a_pin"),
    [
        (["--core-list", "4-5,7"], [3, 3, 3], "4-5,7", 1),
        (["--core-list", "4-5,12", "--threads", 2], [2, 2, 2], "5,12", 3),
        (["--core-list", "6-7,14-15", "--threads", 3], [3, 3, 2], "7,14-15", 4),
    ],
)
def test_one_cpu_of_each_core_is_shown_before_any_sibling(options, counts, present, after_a_pin):
    (worker,) = reports("--hide-other-cpus", *options, command=[f"{FOLDER}/count_cpus"])
    assert (worker["counts"], worker["present"], worker["CPUs after a pin"]) == (counts, present, after_a_pin)
    assert worker["host"] == [16, "0-15", "0-15"]


def test_the_launcher_names_the_flag_when_a_pool_is_pinned_inside_a_wide_mask(launch):
    program = f"{FOLDER}/onnx_pool", native.onnx_library(FOLDER), f"{FOLDER}/relu.onnx", "stay"
    launch("--supervise", *program, before=Cgroup(quota=2).enter).expect("has 2 threads planned.*--hide-other-cpus")


@pytest.mark.thorough  # CI has the same check with one thread, in the peers tier.
@pytest.mark.parametrize(
    ("allocator", "library", "limit"),
    [("tcmalloc", "torch", {"cpus": "6-7"}), ("jemalloc", "openvino", {"cpus": "4-7,12-15", "quota": 2})],
)
def test_results_are_the_same_on_cpus_that_do_not_start_at_0(allocator, library, limit):
    enter = Cgroup(**limit).enter
    worker = native.results_with_the_flag(["--memory-allocator", allocator], ["numpy", library], before=enter)
    assert (worker["count"], worker["allocators"]) == (2, [allocator])
    assert worker[library][1:] == {"torch": [2], "openvino": [2, False]}[library]
