import os

import pytest

from cpulaunch.errors import UsageError
from cpulaunch.supervisor import control
from tests.guest.cgroups import Cgroup
from tests.support.running import WORKER, parse_reports, reports, run, thread_masks, until

PORTLESS = "--ready-timeout", 0  # These workers have no port to show that they are ready.


def masks(workers):
    return [thread_masks(worker["pid"]) for worker in workers]


def test_one_worker_several_scale_up_and_scale_down(launch):
    running = launch("--supervise", *PORTLESS, *WORKER, "serve")
    assert masks(running.ready(1)) == [{tuple(range(8))}]
    assert running.scale(4).returncode == 0
    four = running.ready(5)
    assert masks(four) == [{(0, 1)}, {(2, 3)}, {(4, 5)}, {(6, 7)}]
    assert running.scale(3).returncode == 0
    three = running.ready(6)[:3]
    assert masks(three) == [{(0, 1)}, {(2, 3)}, {(4, 5, 6, 7)}]
    assert (three[:2], three[2]["threads"]) == (four[:2], 4)


def test_restart_always_renews_thread_counts_when_the_cpuset_shrinks_below_the_request(launch):
    group = Cgroup("0-3")
    running = launch("--ncores-per-instance", 2, "--restart", "always", *PORTLESS, *WORKER, "serve", before=group.enter)
    running.ready(2)
    group.write("cpuset.cpus", "6-7")
    assert [(worker["cpus"], worker["threads"]) for worker in running.ready(4)] == [([6], 1), ([7], 1)]


def test_another_user_cannot_control_a_launch(launch):
    running = launch("--supervise", *WORKER, "serve")
    until(lambda: running.pid in control.launches())
    os.seteuid(65534)
    try:
        with pytest.raises(UsageError, match="another user"):
            control.ask(running.pid, {"scale": 2})
    finally:
        os.seteuid(0)
    assert len(control.ask(running.pid, {"ask": "status"})["workers"]) == 1


@pytest.mark.parametrize(("policy", "shown"), [("preferred", "local"), ("interleave", "interleave:0-1")])
def test_memory_of_a_worker_on_two_nodes(policy, shown):
    assert reports("--memory-policy", policy)[0]["memory"] == shown


def test_losing_the_memory_binding_is_said():
    result = run("-n", 2, "--backend", "taskset", *WORKER, "report")
    assert [worker["cpus"] for worker in parse_reports(result.stdout)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "--cap-add SYS_NICE" in result.stderr
