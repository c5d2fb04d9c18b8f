import os
import signal
import sys

from tests.guest.cgroups import Cgroup
from tests.support.running import WORKER, alive, reports, run, run_json, thread_masks


def placed(workers):
    return [(worker["cpus"], worker["threads"], worker["memory"]) for worker in workers]


def test_a_cpuset_on_the_second_node():
    workers = reports("-n", 2, before=Cgroup("4-7,12-15", "1").enter)
    assert placed(workers) == [([4, 5], 2, "prefer:1"), ([6, 7], 2, "prefer:1")]


def test_a_quota_of_four():
    workers = reports("-n", 2, "--memory-policy", "bind", before=Cgroup(quota=4).enter)
    assert placed(workers) == [([0, 1, 2, 3, 8, 9, 10, 11], 2, "bind:0"), ([4, 5, 6, 7, 12, 13, 14, 15], 2, "bind:1")]


def test_the_api_counts_the_quota():
    code = "import cpulaunch, sys; sys.exit(cpulaunch.available_cpus())"
    assert run("redirect", sys.executable, "-c", code, before=Cgroup(quota=3.5).enter).returncode == 3


def test_a_cpuset_that_moves(launch):
    group = Cgroup("0-3")
    running = launch("-n", 2, *WORKER, "child", "thread", "serve", before=group.enter)
    workers = running.ready(2)
    helpers = sorted(running.events("helper", 2), key=lambda helper: helper["rank"])
    assert [worker["cpus"] for worker in workers] == [[0, 1], [2, 3]]
    group.write("cpuset.cpus", "2-5,10-11")
    running.expect("changed from 0-3 to 2-5,10-11")
    running.expect("worker 1: CPUs 4-5")
    for family in workers, helpers:
        assert [thread_masks(member["pid"]) for member in family] == [{(2, 3)}, {(4, 5)}]
    group.set_quota(2)
    running.expect("quota changed from none to 2")
    running.expect("thread count of 2 running workers no longer fits")
    assert all(alive(worker["pid"]) for worker in workers)
    assert "pinned it back" not in running.text
    running.signal(signal.SIGTERM)
    assert running.finish() == 0


def test_ps_sees_throttling(launch):
    running = launch("-c", "echo up; while :; do :; done", program="sh", before=Cgroup(quota=0.05).enter)
    running.expect("up")
    assert [finding["code"] for finding in run_json("ps", "--json", running.pid)["findings"]] == ["throttled"]
    os.kill(running.pid, signal.SIGKILL)
