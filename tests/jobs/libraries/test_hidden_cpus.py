"""--hide-other-cpus on this machine. The guest tier has siblings, cpusets, quotas and the real ONNX Runtime."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest

from cpulaunch.core.cpuset import CpuSet
from tests.peers.native import counting_program
from tests.support.running import CPULAUNCH, ROOT, assert_refused, reports, require, run, script

FLAG = "--hide-other-cpus"


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return counting_program(tmp_path_factory.mktemp("counter"))


def test_each_worker_counts_its_own_cpu_and_ids_keep_their_range(two_cpus, counter):
    (unhidden,) = reports(command=[counter])
    assert min(unhidden["counts"]) > 1
    for worker, cpu in zip(reports("-n", 2, FLAG, command=[counter]), two_cpus, strict=True):
        assert (worker["counts"], worker["present"], worker["host"]) == ([1, 1, 1], str(cpu), unhidden["host"])


@pytest.mark.parametrize(("options", "count", "after_a_pin"), [(["--quota", 1], 1, 2), ([], 2, 1)])
def test_a_pin_is_ignored_only_where_the_cpus_stand_for_a_count(two_cpus, counter, options, count, after_a_pin):
    (worker,) = reports(FLAG, *options, command=[counter])
    assert (worker["counts"], worker["pin error"], worker["CPUs after a pin"]) == ([count] * 3, 0, after_a_pin)


@pytest.mark.peers
def test_on_arm_every_present_cpu_has_an_id_below_their_count(two_cpus, tmp_path):
    """ONNX Runtime indexes an array of that count by those ids."""
    compiler, library, program = require("aarch64-linux-gnu-gcc"), tmp_path / "library.so", tmp_path / "counter"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, ROOT / "cpulaunch/native/hide_cpus.c"], check=True)
    subprocess.run([compiler, "-o", program, ROOT / "tests/jobs/libraries/count_cpus.c"], check=True)
    emulator = require("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_PRELOAD={library}"
    (worker,) = reports("-n", 2, "--rank", 1, command=[*emulator, program])
    present = CpuSet.parse(worker["present"])
    assert (worker["counts"], max(present) < len(present)) == ([1, 1, 1], True)


def test_a_thread_that_is_elsewhere_does_move_to_a_listed_cpu(two_cpus):
    code = f"""
import ctypes, os, threading
listed = int(open("/sys/devices/system/cpu/present").read())
os.sched_setaffinity(0, [{two_cpus[0]}])
mask = (1 << listed).to_bytes(128, "little")
ctypes.CDLL(None).pthread_setaffinity_np(ctypes.c_ulong(threading.get_ident()), 128, mask)
print(os.sched_getaffinity(0) == {{listed}} != {{{two_cpus[0]}}})"""
    assert run(FLAG, "--threads", 1, sys.executable, "-c", code).stdout == "True\n"


def test_taskset_still_narrows_a_mask(two_cpus):
    code = "import os; open('/sys/devices/system/cpu/present'); print(*os.sched_getaffinity(0))"
    assert (
        run(FLAG, "--quota", 1, "taskset", "-c", two_cpus[1], sys.executable, "-c", code).stdout == f"{two_cpus[1]}\n"
    )


def test_an_inner_launch_sees_the_machine_and_its_workers_their_own_part(two_cpus, counter):
    workers = reports(FLAG, command=[CPULAUNCH, "-n", 2, counter])
    assert [(worker["counts"], worker["present"]) for worker in workers] == [([1] * 3, str(cpu)) for cpu in two_cpus]


def test_python_counts_the_planned_threads():
    code = "import os, psutil; print(os.cpu_count(), psutil.cpu_count())"
    result = run("--threads", 4099, sys.executable, "-c", code, env={"CPULAUNCH_HIDE_OTHER_CPUS": "1"})
    assert result.stdout == "4099 4099\n"


def test_other_files_open_as_usual(tmp_path):
    code = """
import ctypes, os
os.umask(0)
print(oct(os.fstat(os.open("new", os.O_CREAT | os.O_WRONLY, 0o654)).st_mode))
libc = ctypes.CDLL(None, use_errno=True)
for path in b"missing", None:
    print(libc.open(path, 0), ctypes.get_errno(), libc.fopen(path, b"r"))"""
    expected = f"0o100654\n-1 {errno.ENOENT} 0\n-1 {errno.EFAULT} 0\n"
    assert run(FLAG, sys.executable, "-c", code, cwd=tmp_path).stdout == expected


def test_the_users_preload_stays_first():
    result = run(FLAG, "--env", "LD_PRELOAD=libm.so.6", CPULAUNCH, FLAG, "printenv", "LD_PRELOAD")
    assert list(map(os.path.basename, result.stdout.strip().split(":"))) == ["libm.so.6", "libcpulaunch_hide_cpus.so"]


def test_a_static_program_runs_with_a_warning(tmp_path):
    program = counting_program(tmp_path, "-static")
    for command in program, script(tmp_path / "script", f"#!{program}\n"):
        result = run(FLAG, command)
        assert (result.returncode, "linked statically" in result.stderr) == (0, True)
    assert_refused(run(FLAG, "--strict", program), "linked statically")


def test_a_program_for_another_c_library_gets_a_warning_and_no_preload(tmp_path):
    program = counting_program(tmp_path, "-Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1")
    plan = json.loads(run(FLAG, "--dry-run", "--json", program).stdout)
    assert "cpus-not-hidden" in [note["code"] for note in plan["notes"]]
    assert "LD_PRELOAD" not in plan["workers"][0]["env"]


def test_a_program_that_it_reaches_gets_no_warning(counter):
    assert "warning" not in run(FLAG, counter).stderr


def test_plain_copies_cannot_have_it(counter):
    assert reports(FLAG, "--threads", 1, command=[CPULAUNCH, "--plain", counter]) == reports(command=[counter])
    assert_refused(run(FLAG, "--plain", "true"), "conflicts")


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "cause"), [("plain", "does not load"), ("a space", "contains a space")])
def test_a_library_that_cannot_be_preloaded_is_refused(tmp_path, folder, cause):
    package = shutil.copytree(ROOT / "cpulaunch", tmp_path / folder / "cpulaunch")
    (package / "native" / "libcpulaunch_hide_cpus.so").write_text("for another machine")
    command = sys.executable, "-m", "cpulaunch", FLAG, "true"
    assert_refused(subprocess.run(command, cwd=package.parent, capture_output=True, text=True), cause)


@pytest.mark.slow
def test_the_launcher_names_the_flag_when_a_thread_strays(launch, two_cpus):
    code = f"import os, signal; os.sched_setaffinity(0, {two_cpus}); signal.pause()"
    launch("-n", 2, sys.executable, "-c", code).expect(f"left CPUs .* add {FLAG}")
    assert FLAG not in launch("-n", 2, FLAG, sys.executable, "-c", code).expect("left CPUs .*\n")[0]


def test_ps_names_the_flag(launch, two_cpus):
    code = f"""
import os, signal, threading
thread = threading.Thread(target=signal.pause)
thread.start()
os.sched_setaffinity(thread.native_id, {two_cpus})
print("moved", flush=True)"""
    running = launch("-n", 2, "--rank", 0, sys.executable, "-c", code)
    running.expect("^moved")
    assert FLAG in run("ps", running.pid).stdout


@pytest.mark.slow
def test_bench_drops_the_flag_from_its_plain_copies():
    result = run("bench", FLAG, "--rounds", 2, "true", timeout=120)
    assert result.returncode == 0, result.stderr
