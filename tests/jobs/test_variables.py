"""The thread variables that real workers get, and the notes on variables and placeholders."""

import glob
import os
import sys

import pytest

from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import assert_refused, reports, run, run_json

pytestmark = pytest.mark.usefixtures("two_cpus")

FOLLOWERS = "MKL_NUM_THREADS OPENBLAS_NUM_THREADS BLIS_NUM_THREADS NUMEXPR_NUM_THREADS"
VLLM = "VLLM_CPU_OMP_THREADS_BIND"


def got(names, *options, **inherited):
    return list(reports(*options, env=inherited | {"REPORT": names})[-1]["env"].values())


def notes(*arguments, **inherited):
    return {note["code"]: note for note in run_json("--dry-run", "--json", *arguments, env=inherited)["notes"]}


@pytest.mark.parametrize(
    ("options", "inherited", "expected"),
    [
        ("--env OMP_NUM_THREADS=1", {}, "1111"),
        ("--env OMP_NUM_THREADS=3,1", {"MKL_NUM_THREADS": "9"}, "3333"),
        ("--env OMP_NUM_THREADS=1 --env MKL_NUM_THREADS=5", {}, "5111"),
        ("--expand --threads 4 --env OMP_NUM_THREADS={ninstances}", {}, "1111"),
        ("--env OMP_NUM_THREADS=many", {}, "2222"),
        ("--env OMP_NUM_THREADS=0", {}, "2222"),
        ("--keep-env", {"OMP_NUM_THREADS": "1"}, "1111"),
        ("--keep-env", {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "7"}, "1711"),
        ("", {"OMP_NUM_THREADS": "1"}, "2222"),
    ],
)
def test_the_variables_that_beat_openmps_follow_the_users_count(options, inherited, expected):
    assert run(*options.split(), "printenv", *FOLLOWERS.split(), env=inherited).stdout.split() == list(expected)


@pytest.mark.parametrize(
    ("options", "inherited", "expected"),
    [
        ("", {}, ["2", None]),
        ("", {"NUMEXPR_MAX_THREADS": "128"}, ["2", "128"]),
        ("", {"NUMEXPR_MAX_THREADS": "1"}, ["2", "64"]),
        ("--threads 96", {}, ["96", "96"]),
        ("--env OMP_NUM_THREADS=96", {}, ["96", "96"]),
        ("--env NUMEXPR_MAX_THREADS=1", {}, ["1", "1"]),
        ("--keep-env", {"NUMEXPR_MAX_THREADS": "1"}, ["1", "1"]),
    ],
)
def test_numexprs_ceiling_is_never_lowered_nor_exceeded(options, inherited, expected):
    assert got("NUMEXPR_NUM_THREADS NUMEXPR_MAX_THREADS", *options.split(), **inherited) == expected


def test_python_counts_the_hosts_cpus_unless_they_are_hidden():
    python = next(iter(glob.glob(os.path.expanduser("~/.pyenv/versions/3.1[3-9]*/bin/python"))), sys.executable)
    code = "import multiprocessing, os; multiprocessing.Pool(os.cpu_count() - 1).close()"
    assert run("-n", 2, python, "-c", code).returncode == 0
    assert run("--threads", 1, "--hide-other-cpus", python, "-c", "import os; print(os.cpu_count())").stdout == "1\n"
    assert got("PYTHON_CPU_COUNT LOKY_MAX_CPU_COUNT") == [None, None]


def test_vllm_gets_no_list_unless_the_user_insists():
    assert got(VLLM, "-n", 2) == got(VLLM, **{VLLM: "0-7|8-15"}) == ["nobind"]
    assert VLLM in notes(**{VLLM: "0-7|8-15"})["env-replaced"]["message"]
    assert got(VLLM, "--keep-env", **{VLLM: "0|1"}) == got(VLLM, "--env", f"{VLLM}=0|1") == ["0|1"]


def test_vllm_is_not_bound_under_a_quota(tmp_path):
    root = write(tmp_path, files(machine((64,), smt=1)), cgroup_v2(cpu_max="400000 100000"))
    (worker,) = run_json("--dry-run", "--json", "--sysroot", root)["workers"]
    assert (worker["env"][VLLM], worker["env"]["OMP_NUM_THREADS"]) == ("nobind", "4")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("CPULAUNCH_NINSTANCE", "CPULAUNCH_NINSTANCES"),
        ("CPULAUNCH_WORKERS", "CPULAUNCH_NINSTANCES"),
        ("CPULAUNCH_CORELIST", "CPULAUNCH_CORE_LIST"),
        ("CPU_LAUNCH_THREADS", "CPULAUNCH_THREADS"),
        ("cpulaunch_grace", "CPULAUNCH_GRACE"),
    ],
)
def test_a_misspelt_variable_gets_a_warning(wrong, right):
    result = run("true", env={wrong: "secret"})
    assert (result.returncode, "secret" in result.stderr) == (0, False)
    assert f"warning: {wrong} is set, but no option reads it; did you mean {right}?" in result.stderr
    assert_refused(run("--strict", "true", env={wrong: "2"}), right)


def test_service_links_and_our_own_variables_get_no_note():
    address = "tcp://127.0.0.1:80"
    links = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80", "PORT": address}
    links |= {"PORT_80_TCP": address, "PORT_80_TCP_PROTO": "tcp", "PORT_53_UDP_ADDR": "127.0.0.1"}
    env = {f"CPULAUNCH_{service}{name}": links[name] for service in ("", "EXAMPLE_", "THREADS_") for name in links}
    result = run("--supervise", "--", "cpulaunch", "true", env=env | {"CPULAUNCH_GRACE": "1"})
    assert (result.returncode, "CPULAUNCH_" in result.stderr) == (0, False)
    assert not notes(CPULAUNCH_IMAGE_TAG="1")["unknown-variable"]["warning"]


def test_a_placeholder_without_expand_gets_a_note():
    assert "{rank}, {port}" in notes("echo", "log-{rank}", "{rank}:{port}")["not-expanded"]["message"]
    assert "not-expanded" in notes("--env", "A={cpus}", "true")
    assert "not-expanded" not in notes("--expand", "echo", "{rank}")
    assert "not-expanded" not in notes("sh", "-c", "echo ${rank} {other}")


@pytest.mark.parametrize("name", ["WEB_CONCURRENCY", "UVICORN_WORKERS", "GRANIAN_WORKERS"])
def test_an_inherited_count_of_server_processes_becomes_one(name):
    result = run("-n", 2, "printenv", name, env={name: "2"})
    assert result.stdout == "1\n1\n"
    assert f"replaces inherited {name}=2; --keep-env" in result.stderr


def test_a_count_of_server_processes_is_not_added_and_can_be_kept():
    assert got("WEB_CONCURRENCY") == [None]
    assert got("WEB_CONCURRENCY", "--keep-env", WEB_CONCURRENCY="2") == ["2"]
    assert got("WEB_CONCURRENCY", "--env", "WEB_CONCURRENCY=3", WEB_CONCURRENCY="2") == ["3"]


def test_raising_the_users_single_thread_is_said_with_the_remedy():
    assert "OMP_NUM_THREADS=1; --keep-env" in run("true", env={"OMP_NUM_THREADS": "1"}).stderr
