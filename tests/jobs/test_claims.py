"""Several real launches on one machine."""

import contextlib
import signal
import socket
import sys

import pytest

from cpulaunch.core.cpuset import CpuSet
from tests.support.machines import files, machine, write
from tests.support.running import CPULAUNCH, WORKER, alive, assert_refused, reports, run, run_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

ONE_CORE = "-n", 1, "--ncores-per-instance", 1


def cpus_of(running, count=1):
    return [cpu for worker in running.ready(count) for cpu in worker["cpus"]]


def held():
    return sorted((claim["cpus"], claim["pid"]) for claim in run_json("topology", "--json")["claims"])


@contextlib.contextmanager
def squatting(*names):
    with contextlib.ExitStack() as opened:
        for name in names:
            one = opened.enter_context(socket.socket(socket.AF_UNIX))
            one.bind(b"\0cpulaunch-claim/" + name)
            one.listen()
        yield


@pytest.mark.parametrize("options", [[], ["--supervise"]], ids=["in place", "supervised"])
def test_a_launch_takes_the_free_core_and_a_killed_ones_goes_to_the_next(launch, two_cpus, options):
    first = launch(*ONE_CORE, *options, *WORKER, "serve")
    assert cpus_of(first) == two_cpus[:1]
    second = launch(*ONE_CORE, "--strict", *WORKER, "serve")
    assert cpus_of(second) == two_cpus[1:]
    assert held() == [(two_cpus[:1], first.pid), (two_cpus[1:], second.pid)]
    first.signal(signal.SIGKILL)
    first.finish()
    assert reports(*ONE_CORE, "--strict")[0]["cpus"] == two_cpus[:1]


def test_launches_at_the_same_moment_end_up_disjoint(launch, two_cpus):
    for _ in range(5):
        pair = [launch(*ONE_CORE, "--strict", *WORKER, "serve") for _ in two_cpus]
        assert sorted(cpu for running in pair for cpu in cpus_of(running)) == two_cpus
        for running in pair:
            running.close()


@pytest.mark.parametrize("options", [ONE_CORE, ["-n", 2], ["-n", 2, "--rank", 1]], ids=str)
def test_an_overlap_names_the_other_launch_and_strict_refuses_it(launch, options):
    other = launch("-n", 2, "--", *WORKER, "serve")
    other.ready(2)
    name = f"launch {other.pid}"
    result = run(*options, "true")
    assert (result.returncode, result.stderr.count(name)) == (0, 1)
    assert_refused(run(*options, "--strict", "true"), name)
    assert held() == [(cpus_of(other, 2), other.pid)]
    for verb in "topology", "--dry-run":
        assert f" by {name} (python" in run(verb).stdout


def test_a_claim_follows_scale_and_no_running_worker_moves(launch, two_cpus):
    first = launch(*ONE_CORE, *WORKER, "serve")
    first.ready(1)
    second = launch(*ONE_CORE, "--ready-after", 0, *WORKER, "serve")
    (worker,) = second.ready(1)
    first.close()
    assert second.scale(2).returncode == 0
    assert (cpus_of(second, 2), held()) == (two_cpus[::-1], [(two_cpus, second.pid)])
    assert second.scale(1).returncode == 0
    assert (held(), alive(worker["pid"])) == ([(two_cpus[1:], second.pid)], True)


def test_a_launch_inside_a_worker_does_not_avoid_its_own(two_cpus):
    inner = CPULAUNCH, "--strict", *ONE_CORE, *WORKER, "report"
    assert [worker["cpus"] for worker in reports("--supervise", command=inner)] == [two_cpus[:1]]


def test_nor_does_one_that_has_lost_its_parent(tmp_path):
    orphan = f"( (until [ -e go ]; do sleep 0.05; done; {CPULAUNCH} --strict true; echo $?) & ); touch go"
    assert run("sh", "-c", orphan, cwd=tmp_path).stdout == "0\n"


def test_a_dump_ignores_claims(launch, tmp_path):
    launch("-n", 2, *WORKER, "serve").ready(2)
    plan = run_json(*ONE_CORE, "--strict", "--dry-run", "--json", "--sysroot", write(tmp_path, files(machine())))
    assert (plan["workers"][0]["cpus"], plan["claims"]) == ([0], [])


@pytest.mark.parametrize("options", [["--plain"], ["--backend", "none"], ["--quota", 1]], ids=str)
def test_workers_that_roam_hold_nothing(launch, options):
    launch(*options, *WORKER, "serve").ready(1)
    assert held() == []


def test_no_name_that_another_process_takes_stops_a_launch(two_cpus):
    names = b"1/1/a/9-1", b"1/1/b/0-99999999999", b"1/1/c/,,-", b"1/1/d/\xff\n", b"1/9999999/e/0-8191", b"turn"
    with squatting(*names):
        result = run(*ONE_CORE, *WORKER, "report")
    assert result.returncode == 0
    assert "a launch in another container" in result.stderr
    assert "has the lock for choosing cores" in result.stderr


def test_a_long_list_of_cpus_is_claimed_whole(launch):
    prelude = "from cpulaunch.linux.claims import *"
    holder = launch(
        "-uc", f"{prelude}; hold(CpuSet(range(0, 900, 2))); print('held'); time.sleep(600)", program=sys.executable
    )
    holder.expect("held")
    reader = launch(
        "-c", f"{prelude}; print(*(c.cpus for c in of_others(CpuSet(range(1024)))))", program=sys.executable
    )
    assert (reader.finish(), reader.text) == (0, f"{CpuSet(range(0, 900, 2))}\n")


def test_ps_tells_two_commands_how_to_keep_apart(launch):
    pair = [launch(*WORKER, step) for step in ("serve", "stubborn")]
    pids = [running.ready(1)[0]["pid"] for running in pair]
    (overlap,) = (finding for finding in run_json("ps", "--json", *pids)["findings"] if finding["code"] == "overlap")
    assert "--ncores-per-instance" in overlap["hint"]


def test_ps_advises_fewer_workers_where_there_are_too_few_cores(launch):
    pair = [launch("-n", 2, *WORKER, step) for step in ("serve", "stubborn")]
    for running in pair:
        running.ready(2)
    (overlap,) = run_json("ps", "--json", *(running.pid for running in pair))["findings"]
    assert "fewer workers" in overlap["hint"]
