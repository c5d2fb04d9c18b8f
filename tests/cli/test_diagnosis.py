"""What `ps` and `doctor` find, and what `ps` costs."""

import sys

import pytest

from cpulaunch.diagnosis import usage
from cpulaunch.diagnosis.discovery import find_subjects
from cpulaunch.host.machine import read_machine
from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import ROOT, WORKER, run, run_json

pytestmark = pytest.mark.slow

POOL = """
import multiprocessing, os, signal, sys
if __name__ == "__main__":
    pool = multiprocessing.get_context(sys.argv[1]).Pool(int(sys.argv[2]))
    pool.apply(os.getpid)
    print("up", flush=True)
    signal.pause()
"""


def findings(verb, *arguments):
    return {finding["code"]: finding for finding in run_json(verb, "--json", *arguments)["findings"]}


@pytest.mark.usefixtures("two_cpus")
@pytest.mark.parametrize(
    ("options", "method", "size", "is_found"),
    [
        (["--ncores-per-instance", 1], "fork", 2, True),
        (["--ncores-per-instance", 1], "spawn", 2, True),
        (["--ncores-per-instance", 1], "spawn", 1, False),  # It has a helper beside it.
        (["--threads", 1], "fork", 2, False),
    ],
)
def test_ps_finds_a_pool_that_is_too_large_for_its_worker(launch, options, method, size, is_found):
    running = launch("-n", 1, *options, "--", sys.executable, "-c", POOL, method, size)
    running.expect("^up")
    hint = findings("ps", running.pid).get("too-many-processes", {}).get("hint", "")
    assert ("{threads}" in hint) == is_found


@pytest.mark.usefixtures("two_cpus")
@pytest.mark.parametrize(("options", "hints"), [(["-n", 3], [True]), (["-n", 2, "--quota", 1], [])])
def test_one_launch_overlaps_only_if_it_has_too_many_workers(launch, options, hints):
    running = launch(*options, *WORKER, "serve")
    running.ready(options[1])
    assert ["fewer workers" in finding["hint"] for finding in findings("ps", running.pid).values()] == hints


def test_the_work_of_ps_grows_no_faster_than_the_workers(launch, monkeypatch):
    monkeypatch.setattr(usage, "_INTERVAL", 0)

    def calls(count):
        code = f"for n in $(seq {count}); do sleep 600 & done; echo up; wait"
        running = launch("-c", code, program="sh")
        running.expect("up")
        made = 0

        def note(*_):
            nonlocal made
            made += 1

        machine = read_machine()
        sys.setprofile(note)
        try:
            assert len(usage.sample(find_subjects([running.pid]), machine)) == count + 1
        finally:
            sys.setprofile(None)
        running.close()
        return made

    calls(2)  # for what is imported and compiled once
    assert 5 * calls(40) >= calls(200)  # in this order, since the ended ones may linger as zombies


@pytest.mark.parametrize(("own", "parents", "is_found"), [(1, 0, True), (0, 1, True), (0, 0, False)])
def test_doctor_names_a_cgroup_that_is_killed_whole(tmp_path, own, parents, is_found):
    groups = cgroup_v2("/pod", memory_oom_group=parents), cgroup_v2("/pod/job", memory_oom_group=own)
    root, dump = write(tmp_path / "root", files(machine()), *groups), tmp_path / "dump.tar.gz"
    run("topology", "--sysroot", root, "--dump", dump)
    for source in root, dump:
        assert (
            "--max-memory" in findings("doctor", "--sysroot", source).get("oom-group", {}).get("hint", "")
        ) == is_found


def test_the_unit_outlives_a_worker_that_is_killed_for_memory():
    assert "OOMPolicy=continue" in (ROOT / "examples" / "cpulaunch.service").read_text().splitlines()


@pytest.mark.usefixtures("two_cpus")
@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        (["--workers", 2], "run `cpulaunch --ninstances 2 -- sh 'my server' --workers 1` instead"),
        (["-w2"], "run `cpulaunch --ninstances 2 -- sh 'my server' -w1` instead"),
        ([], "set the server to one worker and put `cpulaunch --ninstances 2 --` before its command"),
    ],
)
def test_ps_gives_the_command_that_replaces_a_server_with_workers_of_its_own(launch, tmp_path, option, remedy):
    # The workers' command lines differ, as those of uvicorn's do.
    (tmp_path / "my server").write_text("sleep 600 & sleep 601 & echo up; wait")
    running = launch("my server", *option, program="sh", cwd=tmp_path)
    running.expect("up")
    assert remedy in findings("ps", running.pid)["overlap"]["hint"]
