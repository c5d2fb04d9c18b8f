import json
import subprocess
import sys

import pytest

import cpulaunch
from tests.support.machines import files, machine, write
from tests.support.running import run


def python(code):
    preamble = "import cpulaunch, json, os, sys, threading\n"
    result = subprocess.run([sys.executable, "-c", preamble + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_plan(tmp_path):
    plan = cpulaunch.plan(2, node_id=1, core_list=range(4, 8), sysroot=write(tmp_path, files(machine())))
    assert [(str(worker.cpus), worker.threads) for worker in plan.workers] == [("4-5", 2), ("6-7", 2)]


@pytest.mark.parametrize("arguments", [{"ninstances": 0}, {"core_list": []}, {"core_list": [-1]}, {"remainder": "x"}])
def test_a_bad_request_raises_the_projects_error(arguments):
    with pytest.raises(cpulaunch.CpulaunchError):
        cpulaunch.plan(**arguments)


def test_a_declared_quota_counts_in_every_function_and_inside_a_worker(two_cpus, tmp_path):
    assert [
        worker.threads for worker in cpulaunch.plan(2, quota=4, sysroot=write(tmp_path, files(machine()))).workers
    ] == [2, 2]
    assert python("print([cpulaunch.available_cpus(quota=1.5), cpulaunch.pin(0, 1, quota=1).threads])")[0] == [1, 1]
    assert (
        run("--quota", 1, sys.executable, "-c", "import cpulaunch; print(cpulaunch.available_cpus())").stdout == "1\n"
    )
    with pytest.raises(cpulaunch.CpulaunchError, match="quota"):
        cpulaunch.plan(quota=0)


def test_it_loads_none_of_the_dependencies(two_cpus):
    code = "print(json.dumps([cpulaunch.available_cpus(), sorted({'click', 'psutil', 'cpuinfo'} & set(sys.modules))]))"
    assert python(code)[0] == [2, []]


def test_pin_moves_every_thread_sets_the_variables_and_can_be_repeated(two_cpus):
    code = """
os.environ["OMP_PLACES"] = "cores"
threading.Thread(target=threading.Event().wait, daemon=True).start()
cpulaunch.pin(0, 2)
cpulaunch.pin(1, 2)
masks = [sorted(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")]
print(json.dumps([masks, os.environ["OMP_NUM_THREADS"], os.environ.get("OMP_PLACES")]))"""
    assert python(code) == ([[two_cpus[1:]] * 2, "1", None], "")


def test_pin_warns_of_a_pool_that_is_already_sized(two_cpus):
    _, warnings = python("import numpy; print(cpulaunch.pin(0, 2).threads)")
    assert "CpulaunchWarning: OpenBLAS loaded before pin()" in warnings


def test_pin_refuses_a_rank_that_is_not_in_the_plan():
    with pytest.raises(cpulaunch.CpulaunchError, match="no rank -1"):
        cpulaunch.pin(-1, 2)
