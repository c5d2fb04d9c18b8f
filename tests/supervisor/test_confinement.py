"""--confine, `ps` and `doctor`."""

import os
import signal
import sys

import pytest

from cpulaunch.linux import fence
from tests.support.machines import cgroup_v2, files, machine, write
from tests.support.running import WORKER, assert_refused, run, run_json, script, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus", "either_start")]

SPIN = "import hashlib, os, threading\ndef spin():\n while 1: hashlib.pbkdf2_hmac('sha1', b'', b'', 10**6)\n"


def findings(*pids):
    return {finding["code"]: finding for finding in run_json("ps", "--json", *pids)["findings"]}


def test_watch_brings_back_a_descendants_thread_and_warns_once(launch, two_cpus):
    home, away = two_cpus
    running = launch("-n", 2, "sh", "-c", '"$@"; true', "sh", *WORKER, f"thread={away}@0", "serve")
    (thread,) = running.events("thread", 1)
    for _ in range(2):
        until(lambda: os.sched_getaffinity(thread["id"]) == {home})
        os.sched_setaffinity(thread["id"], two_cpus)
    running.signal(signal.SIGTERM)
    running.finish()
    assert running.text.count("'wanderer' of worker 0") == 1


@pytest.mark.parametrize("options", [[], ["--supervise"], ["--backend", "syscall"]])
def test_a_thread_cannot_leave_the_fence(launch, two_cpus, options):
    running = launch("-n", 2, "--rank", 0, "--confine", "fence", *options, *WORKER, f"thread={two_cpus[1]}")
    assert running.finish() == 0
    assert running.events("thread", 1)[0]["cpus"] == two_cpus[:1]


@pytest.mark.parametrize(
    ("processor", "architecture", "number", "fenced"),
    [
        ("aarch64", 0xC00000B7, 122, True),
        ("aarch64", 0xC00000B7, 203, False),
        ("aarch64", 0x40000028, 241, True),
        ("x86_64", 0xC000003E, 203 | 0x40000000, True),
        ("x86_64", 0xC000003E, 241, False),
        ("x86_64", 0x40000003, 241, True),
    ],
)
def test_the_filter_for_other_calling_conventions(processor, architecture, number, fenced):
    program, position, value = fence.program(processor), 0, 0
    while program[position][0] != fence.RETURN:
        operation, if_true, if_false, operand = program[position]
        if operation == fence.IF_EQUAL:
            position += if_true if value == operand else if_false
        else:
            value = value & operand if operation == fence.AND else {0: number, 4: architecture}[operand]
        position += 1
    assert program[position][3] == (0x00050000 if fenced else 0x7FFF0000)


@pytest.mark.parametrize("options", [[], ["--rank", 0]], ids=["supervised", "in place"])
def test_with_confinement_off_ps_reports_the_thread(launch, two_cpus, options):
    running = launch("-n", 2, *options, "--confine", "off", *WORKER, f"thread={two_cpus[1]}@0", "serve")
    running.ready(1 if options else 2)
    result = run("ps", "--check", running.pid)
    assert (result.returncode, "wanderer" in result.stdout) == (1, True)
    assert list(findings(running.pid)) == ["thread-outside-mask"]


def test_ps_counts_an_orphan_as_its_workers(launch, two_cpus):
    orphaning = "sh", "-c", '("$@" &); exec sleep 600', "sh", *WORKER, f"thread={two_cpus[1]}", "serve"
    running = launch("-n", 2, "--rank", 0, "--supervise", "--confine", "off", *orphaning)
    running.ready(1)
    assert list(findings(running.pid)) == ["thread-outside-mask"]


def test_ps_lists_a_healthy_launch(launch, two_cpus):
    running = launch("-n", 2, *WORKER, "thread", "serve")
    workers = running.ready(2)
    listed = [worker for worker in run_json("ps", "--json")["workers"] if worker["launcher"] == running.pid]
    assert [(one["rank"], one["pid"], one["cpus"], one["threads"]) for one in listed] == [
        (rank, workers[rank]["pid"], [two_cpus[rank]], 2) for rank in (0, 1)
    ]
    assert all(one["memory_bytes"] > 1 << 20 for one in listed)
    piped = run("ps", "--check", running.pid)
    assert (piped.returncode, piped.stdout.count(f"{WORKER[-1]} thread serve\n")) == (0, 2)


def test_ps_explains_a_server_started_without_cpulaunch(launch):
    code = (
        SPIN
        + "os.fork() and os.fork() and os.wait()\nfor _ in range(4): threading.Thread(target=spin).start()\nprint('up')"
    )
    running = launch("-uc", code, program=sys.executable)
    running.expect("up", 2)
    assert findings(running.pid).keys() == {"overlap", "oversubscribed"}


def test_ps_of_no_process():
    assert_refused(run("ps", 4194304), "no process")


def test_doctor_names_each_problem_with_its_remedy(tmp_path):
    script(tmp_path / "numactl", "#!/bin/sh\necho 'set_mempolicy: Operation not permitted' >&2; exit 1")
    report = run_json("doctor", "--json", env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "OMP_PLACES": "cores"})
    assert report["backends"]["numactl"] == {"works": False, "reason": "set_mempolicy: Operation not permitted"}
    assert report["backends"]["syscall"]["works"]
    assert {"no-numactl", "harmful-variable"} <= {finding["code"] for finding in report["findings"]}
    assert all(finding["hint"] for finding in report["findings"])
    assert report["cpu"]["brand"]


def test_doctor_reads_a_dump(tmp_path):
    limits = cgroup_v2(cpu_max="200000 100000", cpu_stat="nr_periods 10\nnr_throttled 4")
    write(tmp_path, files(machine()), limits, {"proc/cpuinfo": "model name: Example 9000\nflags: fpu avx2 smep"})
    shown = run("doctor", "--sysroot", tmp_path).stdout
    for fragment in "Example 9000", "instructions  avx2\n", "/sys/fs/cgroup/job/cpu.max", "4 of 10 periods":
        assert fragment in shown
