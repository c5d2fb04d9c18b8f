"""Quotas that the cgroups do not show."""

import pytest

from cpulaunch.core.model import Request
from cpulaunch.errors import UsageError
from cpulaunch.planning.outer_launcher import within_worker
from cpulaunch.planning.quota import declared_quota_variables, with_declared_quota
from cpulaunch.planning.variables import THREADS
from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import reports, run_json

ECS = {"AWS_EXECUTION_ENV": "AWS_ECS_EC2"}


@pytest.mark.parametrize(("visible", "declared", "quota"), [(None, None, None), (None, 2, 2), (4, 2.5, 2.5), (1, 2, 1)])
def test_the_lower_quota_counts_once(visible, declared, quota):
    host = with_declared_quota(machine(quota=visible), declared)
    assert host.quota == quota
    assert with_declared_quota(host, declared) == host


@pytest.mark.parametrize("quota", [0, -1, float("nan"), float("inf"), 10**400, "2", True])
def test_a_quota_is_a_positive_finite_number(quota):
    with pytest.raises(UsageError, match="--quota cannot be"):
        with_declared_quota(machine(quota=0.5), quota)


@pytest.mark.parametrize("declared_again", [None, 6])
def test_an_inner_launcher_keeps_to_its_workers_part(declared_again):
    environ = declared_quota_variables(Request(quota=6)) | {THREADS: "3"}
    assert within_worker(with_declared_quota(machine(), declared_again), environ).quota == 3


@pytest.mark.parametrize(
    ("options", "tree", "env", "threads", "codes"),
    [
        ([], {}, ECS, 32, ["hidden-quota"]),
        (["--strict"], {}, {"AWS_EXECUTION_ENV": "AWS_ECS_FARGATE"}, 32, ["hidden-quota"]),
        ([], {}, {"ECS_CONTAINER_METADATA_URI_V4": "set"}, 32, ["hidden-quota"]),
        ([], {}, {"AWS_EXECUTION_ENV": "AWS_Lambda_python3.12"}, 32, []),
        (["--quota", 2], {}, ECS, 2, ["quota"]),
        ([], {}, ECS | {"CPULAUNCH_QUOTA": "2"}, 2, ["quota"]),
        ([], cgroup_v2(cpu_max="400000 100000"), ECS, 4, ["quota"]),
    ],
)
def test_ecs_gets_a_note_until_a_quota_is_known(tmp_path, options, tree, env, threads, codes):
    root = write(tmp_path, files(machine((32,), smt=1)), tree)
    plan = run_json("--dry-run", "--json", "--sysroot", root, *options, env=env)
    assert (plan["workers"][0]["threads"], [note["code"] for note in plan["notes"]]) == (threads, codes)
    assert all("--quota" in note["hint"] for note in plan["notes"] if note["code"] == "hidden-quota")


def test_a_launch_keeps_to_a_declared_quota(two_cpus):
    (worker,) = reports("--quota", 1)
    assert (worker["cpus"], worker["threads"]) == (two_cpus, 1)
