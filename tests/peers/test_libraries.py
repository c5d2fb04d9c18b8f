"""The real libraries' pools. A count of 3 is neither this machine's size nor the mask's."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hook.test_hook import OLD_ONNX
from tests.peers import native
from tests.peers.old_onnx import old_onnx_folder
from tests.support.running import PATIENCE, oldest_python, reports, run

pytestmark = pytest.mark.peers

POOLS = sys.executable, Path(__file__).with_name("pools.py")


def test_pools_have_the_planned_size(two_cpus):
    (worker,) = reports("--threads", 3, command=(*POOLS, "onnxruntime", "torch", "duckdb"))
    assert (worker["onnxruntime"], worker["torch inter-op"], worker["duckdb"]) == (3, 3, [3, 5])


def test_two_workers_keep_every_pool_at_home(two_cpus):
    command = *POOLS, "numpy", "onnxruntime", "torch"
    workers = reports("-n", 2, "--confine", "off", command=command, env={"PYTHONPATH": old_onnx_folder()})
    for worker, cpu in zip(workers, two_cpus, strict=True):
        assert [worker[name] for name in ("numpy", "onnxruntime", "torch", "masks")] == [1, 1, 1, [[cpu]]]
        assert worker["onnxruntime version"] == "1.19.2"


def test_the_programs_own_torch_count_wins():
    code = """
import torch
print(torch.get_num_interop_threads())
torch.set_num_interop_threads(5)
print(torch.jit.wait(torch.jit.fork(torch.neg, torch.ones(1))).item(), torch.get_num_interop_threads())"""
    assert run("--threads", 3, sys.executable, "-c", code).stdout == "3\n-1.0 5\n"


def test_duckdb_opens_one_file_twice_as_it_would_without_the_hook(tmp_path):
    code = (
        "import duckdb; a = duckdb.connect('a.db'); b = duckdb.connect('a.db'); print(b.sql('SELECT 1').fetchall()[0])"
    )
    assert run(sys.executable, "-c", code, cwd=tmp_path).stdout == "(1,)\n"


def test_the_hook_runs_on_python_3_8_without_cpulaunch(tmp_path):
    python = oldest_python()
    (tmp_path / "onnxruntime.py").write_text(OLD_ONNX)
    assert subprocess.run([python, "-c", "import cpulaunch"], cwd=tmp_path, capture_output=True).returncode
    result = run("-q", "--threads", 3, python, "-c", "import onnxruntime as o; o.InferenceSession('')", cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("3 None\n", "")


@pytest.mark.parametrize("statement", ["import duckdb", "from duckdb import sql"])
def test_importing_duckdb_opens_nothing_that_would_break_a_fork(statement):
    code = f"{statement}; import os; print(len(os.listdir('/proc/self/task')))"
    assert run(sys.executable, "-c", code).stdout == run("--no-python-hook", sys.executable, "-c", code).stdout


def test_duckdb_still_sees_the_callers_variables():
    code = "import duckdb\ndef f(rows): print(duckdb.sql('FROM rows').fetchall())\nf(duckdb.sql('SELECT 7'))"
    assert run(sys.executable, "-c", code).stdout == "[(7,)]\n"


def printed(code, *options, **details):
    result = run("-q", *options, sys.executable, "-c", code, timeout=4 * PATIENCE, **details)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--env", "OMP_NUM_THREADS=1"], {}),
        (["--keep-env"], {"OMP_NUM_THREADS": "1"}),
        (["env", "OMP_NUM_THREADS=1"], {}),
    ],
)
def test_numpy_and_numexpr_go_by_the_users_openmp_count(two_cpus, options, env):
    code = "import numexpr, threadpoolctl as t; print(t.threadpool_info()[0]['num_threads'], numexpr.get_num_threads())"
    assert printed(code, *options, env=env) == "1 1\n"


def test_joblib_has_the_planned_pool_and_counts_the_mask(two_cpus):
    code = "import joblib; print(joblib.effective_n_jobs(-1), joblib.effective_n_jobs(joblib.cpu_count() - 1))"
    assert printed(code, "--quota", 1) == "1 1\n"


ASKS_FOR_MORE = {
    "numexpr": ("import numexpr as n; n.set_num_threads(4); print(n.get_num_threads())", "4"),
    "joblib": ("import joblib; print(joblib.cpu_count(), joblib.effective_n_jobs(4))", "1 4"),
    "numpy": (
        "import numpy, threadpoolctl as t; t.threadpool_limits(2); print(t.threadpool_info()[0]['num_threads'])",
        "2",
    ),
    "numba": (
        "import numba; numba.set_num_threads(2); numba.njit(lambda: numba.set_num_threads(2))()\n"
        "print(numba.get_num_threads())",
        "1",
    ),
    "onnxruntime": (
        "import onnxruntime as o, pools; options = o.SessionOptions(); options.intra_op_num_threads = 4\n"
        "before = len(pools.threads()); session = o.InferenceSession(pools.relu_model(), options)\n"
        "print(len(pools.threads()) - before + 1)",
        "4",
    ),
}


@pytest.mark.parametrize(("code", "expected"), ASKS_FOR_MORE.values(), ids=ASKS_FOR_MORE)
def test_a_library_that_is_asked_for_more_neither_fails_nor_complains(two_cpus, code, expected):
    assert printed(code, "-n", 2, "--rank", 0, cwd=Path(__file__).parent) == f"{expected}\n"


@pytest.mark.parametrize("before", ["", "total(9)"], ids=["imported", "started"])
def test_pin_after_numba(two_cpus, before):
    code = f"""
import cpulaunch, numba, os
def add(n):
    result = 0
    for i in numba.prange(n):
        result += i
    return result
total = numba.njit(parallel=True)(add)
{before}
cpulaunch.pin(0, 2)
os.environ["NUMBA_WARNINGS"] = "0"  # Any such change makes numba read all its variables again.
print(numba.njit(parallel=True)(add)(100), total(100), numba.get_num_threads())
numba.set_num_threads(8)
print(total(100))"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "4950 4950 1\n4950\n", result.stderr


def test_a_convolution_in_a_thread_does_not_fault_its_memory_in_again():
    code = """
import resource, threading, torch
layers = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 1) for _ in range(3)))
def serve():
    faults = []
    for _ in range(30):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        layers(torch.ones(4, 64, 128, 128))
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    print(sum(faults[15:]) // 15)  # The heap takes some requests to reach its size.
threading.Thread(target=serve).start()"""
    assert int(printed(code, "--threads", 1, "--memory-allocator", "keep")) < 1000


INSTRUMENTED = (
    sys.executable,
    "-c",
    "from opentelemetry.instrumentation.auto_instrumentation import run; run()",  # opentelemetry-instrument
    *(f"--{kind}_exporter=none" for kind in ("traces", "metrics", "logs")),
)
NO_EXPORTERS = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}


def test_behind_opentelemetry_pools_are_sized_in_the_program_and_its_children():
    report = """
import duckdb, opentelemetry.trace as trace
print(duckdb.connect().sql("SELECT current_setting('threads')").fetchall()[0], end=" ")
print(type(trace.get_tracer_provider()).__name__)
"""
    code = f"import os, sys; exec({report!r}); sys.stdout.flush(); os.system(sys.argv[1])"
    env = NO_EXPORTERS | {"REPORT": report}
    child = f'{sys.executable} -c "$REPORT"'
    result = run("-q", "--threads", 3, *INSTRUMENTED, sys.executable, "-c", code, child, env=env)
    assert result.stdout == "(3,) TracerProvider\n" * 2, result.stderr


def test_behind_opentelemetry_workers_share_a_port(launch, two_cpus):
    for port in range(16500, 16600):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            break
    server = sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", port
    launch("-n", 2, *INSTRUMENTED, *server, env=NO_EXPORTERS).expect("Serving HTTP", 2)


def test_openvino_has_the_planned_pool_unless_the_program_chooses(two_cpus):
    code = """
import openvino as ov
given = ov.opset13.parameter([64, 64], ov.Type.f32)
model, core, own = ov.Model([ov.opset13.relu(given)], [given]), ov.Core(), {"INFERENCE_NUM_THREADS": 2}
models = [ov.compile_model(model, "CPU"), core.compile_model(model, "CPU"), core.compile_model(model, "CPU", own)]
core.set_property("CPU", own)
for compiled in *models, core.compile_model(model, "CPU"):
    print(compiled.get_property("INFERENCE_NUM_THREADS"), compiled.get_property("ENABLE_CPU_PINNING"))"""
    env = {"PYTHONPATH": native.openvino_folder()}
    assert printed(code, "--quota", 1, env=env) == "1 False\n1 False\n2 False\n2 False\n"


@pytest.mark.parametrize(("allocator", "library"), [("tcmalloc", "openvino"), ("jemalloc", "torch")])
def test_hiding_other_cpus_changes_no_result(two_cpus, allocator, library):
    """The worker's CPU has an id that is not below the count that it sees."""
    options = "-n", 2, "--rank", 1, "--memory-allocator", allocator
    worker = native.results_with_the_flag(options, ["numpy", library])
    assert (worker["count"], worker["cpus"], worker["allocators"]) == (1, two_cpus[1:], [allocator])


def test_a_c_and_a_node_program_on_onnx_runtime_need_the_flag(two_cpus):
    options, command = ("-n", 2, "--confine", "off"), native.both_onnx_programs(native.onnx_programs())
    assert [report["pool"] > 1 for report in reports(*options, command=command)] == [True] * 4
    hidden = reports(*options, "--hide-other-cpus", command=command)
    assert [report["masks"] for report in hidden] == [[str(cpu)] for cpu in two_cpus for _ in ("c", "node")]
