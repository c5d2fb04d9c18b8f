"""The real libraries' pools. A count of 3 is neither this machine's size nor the mask's."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hook.test_hook import OLD_ONNX
from tests.peers.old_onnx import old_onnx_folder
from tests.support.running import reports, run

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
    candidates = [*glob.glob(os.path.expanduser("~/.pyenv/versions/3.8*/bin/python")), shutil.which("python3.8")]
    python = os.environ.get("OLDEST_PYTHON") or next(filter(None, candidates), None) or pytest.skip("needs Python 3.8")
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
