"""Options, refusals, and what `topology` and `--dry-run` print."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from cpulaunch import __version__
from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import CPULAUNCH, assert_refused, run, run_json, script


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "root", files(machine()))


def masks(*options, **details):
    return [worker["cpus"] for worker in run_json("--dry-run", "--json", *options, **details)["workers"]]


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["--core-list", "0-x"], "write it like 0-3,8"),
        (["--core-list", "8000"], "outside the allowed set"),
        (["--core-list", "0-999999999999"], "8,192"),
        (["--ninstance", "2"], "did you mean --ninstances"),
        (["-n", "two"], "not a whole number"),
        (["-n", "4097"], "4,096"),
        (["-n", "-2"], "from 1 to"),
        (["-n", "2", "--rank", "2"], "no rank 2"),
        (["--ncores-per-instance", "8000"], "cannot fit"),
        (["--node-id", "77"], "node 77"),
        (["--backend", "magic"], "numactl"),
        (["--grace", "nan"], "--grace"),
        (["--env", "NAME"], "NAME=VALUE"),
        (["--listen", "8000"], "127.0.0.1:8000"),
        (["--base-port", "65535", "-n", "2"], "65534 or lower"),
        (["-q", "-v"], "conflicts"),
        (["--json"], "--dry-run"),
        (["--sysroot", "/"], "--dry-run"),
        (["--log-dir", "/dev/null/logs"], "--log-dir"),
        (["-n", "4000", "--strict"], "--strict"),
        (["--expand", "--env", "A={port}"], "--base-port"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(arguments, fragment):
    assert_refused(run(*arguments, "--", "echo", "started"), fragment)


def test_no_command():
    assert_refused(run("-n", "2"), "no command")


def test_a_bad_variable_is_named():
    assert_refused(run("true", env={"CPULAUNCH_NINSTANCES": "lots"}), "CPULAUNCH_NINSTANCES")


def test_a_verb_after_its_option_is_told_the_order(root):
    assert_refused(run("--sysroot", root, "topology"), "must come first", "`cpulaunch topology`")


def test_a_mistyped_verb():
    assert_refused(run("topolgy"), "cpulaunch topology", status=127)


def test_variables_flags_and_their_order(root):
    assert len(masks("--sysroot", root, env={"CPULAUNCH_NINSTANCES": "4"})) == 4
    assert len(masks("--sysroot", root, env={"CPULAUNCH_NINSTANCES": "", "CPULAUNCH_STRICT": ""})) == 1
    assert len(masks("--sysroot", root, "-n", 8, "-n", 2, env={"CPULAUNCH_NINSTANCES": "4"})) == 2
    assert len(masks("--sysroot", root, "--ncores_per_instance=1")) == 8
    assert len(masks("--sysroot", root, env={"CPULAUNCH_USE_LOGICAL_CORES": "1"})[0]) == 16
    assert len(masks("--sysroot", root, "-v", env={"CPULAUNCH_USE_LOGICAL_CORES": "0", "CPULAUNCH_QUIET": "1"})[0]) == 8


@pytest.mark.parametrize("before", [["--"], ["-n", "1"], ["-n", "1", "--"]])
def test_a_word_is_a_verb_only_in_first_position(tmp_path, before):
    script(tmp_path / "ps", '#!/bin/sh\necho "the system ps $*"')
    result = run(*before, "ps", "--json", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert result.stdout == "the system ps --json\n"


def test_topology_json(tmp_path):
    limits = cgroup_v2(cpu_max="150000 100000", cpuset_cpus_effective="0-2")
    document = run_json("topology", "--json", "--sysroot", write(tmp_path, files(machine((2,))), limits))
    expected = {
        "schema": 1,
        "online": [0, 1, 2, 3],
        "allowed": [0, 1, 2],
        "cores": [[0, 2], [1, 3]],
        "packages": [[0, 1, 2, 3]],
        "nodes": {"0": [0, 1, 2, 3]},
        "memory_nodes": [0],
        "l3": [[0, 1, 2, 3]],
        "kinds": None,
        "quota": 1.5,
    }
    assert {key: document[key] for key in expected} == expected


def test_the_map_of_512_cpus_fits_a_screen_and_names_its_limits(tmp_path):
    write(tmp_path, files(machine((128, 128), l3=16)), cgroup_v2(cpuset_cpus_effective="0-7,256-259"))
    lines = run("topology", "--sysroot", tmp_path).stdout.splitlines()
    assert len(lines) < 15
    assert max(map(len, lines)) <= 110
    assert "node 0  ####++++........|" in lines[2]
    assert "/sys/fs/cgroup/job/cpuset.cpus.effective" in lines[-1]


def test_dry_run_shows_the_plan_starts_nothing_and_leaks_nothing(root, tmp_path):
    command = "--sysroot", root, "-n", 2, "--dry-run", "--", "touch", tmp_path / "a file"
    plan = run_json("--json", *command, env={"API_KEY": "hunter2", "CPULAUNCH_GRACE": "1.2345"})
    assert (plan["schema"], plan["backend"], plan["idle"]) == (1, "numactl", list(range(8, 16)))
    assert plan["workers"][1]["argv"][:4] == ["numactl", "--physcpubind=4-7", "--preferred=1", "--"]
    assert plan["workers"][1]["env"]["OMP_NUM_THREADS"] == "4"
    assert "hunter2" not in json.dumps(plan)
    shown = run(*command).stdout
    assert f"--preferred=1 -- touch '{tmp_path}/a file'" in shown
    assert "node 0  0 0 0 0\nnode 1  1 1 1 1" in shown
    assert not (tmp_path / "a file").exists()


def test_a_dump_gives_the_same_plan_and_names_nobody(tmp_path):
    secrets = {
        "proc/cpuinfo": "processor: 0\nSerial: SECRET",
        "proc/self/status": "Name: SECRET\nCpus_allowed_list: 1-19",
    }
    limits = cgroup_v2("/SECRET", cpu_max="550000 100000", cpuset_cpus_effective="0-17", cpuset_mems_effective="1")
    source = write(tmp_path / "source", files(machine(efficient=4, l3=2)), secrets, limits)
    dump = tmp_path / "dump.tar.gz"
    assert run("topology", "--sysroot", source, "--dump", dump).returncode == 0
    with tarfile.open(dump) as archive:
        assert not any(b"SECRET" in one.name.encode() + archive.extractfile(one).read() for one in archive)
        assert json.load(archive.extractfile("cpulaunch-dump.json"))["schema"] == 1
    before, after = (run_json("topology", "--json", "--sysroot", root) | {"limits": 0} for root in (source, dump))
    assert before == after
    assert masks("-n", 3, "--sysroot", source) == masks("-n", 3, "--sysroot", dump)


def test_a_dump_of_this_machine(tmp_path):
    run("topology", "--dump", tmp_path / "here.tar.gz")
    assert masks("-n", 2, "--sysroot", tmp_path / "here.tar.gz") == masks("-n", 2)


def test_bad_dumps(tmp_path):
    run("topology", "--dump", tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:300])
    newer = write(tmp_path / "newer", {"cpulaunch-dump.json": '{"schema": 2}'})
    for path, fragment in (
        (tmp_path / "cut", "whole"),
        (tmp_path / "no", "No such"),
        (tmp_path, "no CPU"),
        (newer, "upgrade"),
    ):
        assert_refused(run("topology", "--sysroot", path), fragment)
    assert_refused(run("topology", "--dump", tmp_path / "no" / "dump"), "cannot write")


def test_the_short_help_fits_a_screen_and_the_long_one_has_the_rest():
    short, long = run("-h").stdout, run("--help").stdout
    assert len(short.splitlines()) <= 30
    assert ("--ninstances" in short, "--memory-policy" in short, "--memory-policy" in long) == (True, False, True)


def test_output_that_cannot_be_written_gives_no_traceback():
    with open("/dev/full", "w") as full:
        result = run("topology", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, len(result.stderr.splitlines())) == (125, 1)


def test_version_by_both_entry_points():
    as_module = subprocess.check_output([sys.executable, "-m", "cpulaunch", "--version"], text=True)
    assert as_module == run("--version").stdout == f"cpulaunch {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"), [("--ninst", "--ninstances"), ("top", "topology"), ("ps --ch", "--check")]
)
def test_completion(typed, offered):
    asking = {"_CPULAUNCH_COMPLETE": "bash_complete", "COMP_WORDS": f"cpulaunch {typed}"}
    assert run(env=asking | {"COMP_CWORD": str(len(typed.split()))}).stdout == f"plain,{offered}\n"


def test_another_operating_system():
    code = "import sys; sys.platform = 'darwin'; from cpulaunch.__main__ import main; main()"
    assert_refused(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True), "Linux", status=125)


def test_the_launch_path_loads_nothing_large_that_it_can_do_without():
    def modules(*arguments):
        trace = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
        return {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}

    loaded = modules(CPULAUNCH, "-n", "2", "true") - modules("-c", "import click")
    assert "cpulaunch.supervisor.rules.lifecycle" in loaded
    assert "cpulaunch.supervisor.rules.lifecycle" not in modules(CPULAUNCH, "true")
    assert not loaded & {"asyncio", "cpuinfo", "importlib.metadata", "psutil", "tarfile", "cpulaunch.bench"}


def test_a_short_option_is_suggested_for_a_long_one_like_it():
    assert_refused(run("--n", 2, "true"), "did you mean -n")


@pytest.mark.parametrize("words", ["-n 2", "-n2", "-n=2", "-qn 2", "-qn2"])
def test_short_options_may_run_together(root, words):
    assert len(masks("--sysroot", root, *words.split())) == 2
