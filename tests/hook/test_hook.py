"""The worker hook, against stand-ins for the libraries. The peers tier has the real ones."""

import glob
import json
import os
import shutil
import sys

import pytest

from cpulaunch.hook import protocol
from tests.support.load import answering_pids
from tests.support.running import ROOT, free_ports, run

OLD_ONNX = """
__version__ = "1.19.2"
class SessionOptions:
    intra_op_num_threads = inter_op_num_threads = 0
class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None):
        print((sess_options or SessionOptions).intra_op_num_threads, providers)
"""


@pytest.fixture
def worker(tmp_path):
    def started(code, *options, logging="-q", **modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(source)
        return run(logging, "--threads", 3, "--env", f"PYTHONPATH={tmp_path}", *options, sys.executable, "-c", code)

    return started


def test_it_fills_in_only_what_the_program_left_unset(worker):
    code = """
from onnxruntime import *
InferenceSession("model", providers="cpu")
options = SessionOptions()
InferenceSession("model", options)
options.intra_op_num_threads = 7
InferenceSession("model", sess_options=options)"""
    assert worker(code, onnxruntime=OLD_ONNX).stdout == "3 cpu\n3 None\n7 None\n"
    assert worker(code, "--no-python-hook").stdout == "0 cpu\n0 None\n7 None\n"


def test_llama_cpp_python_gets_the_counts_that_the_program_left_unset(worker):
    library = """
class Llama:
    def __init__(self, model_path, n_threads=None, *, n_threads_batch=None):
        print(n_threads, n_threads_batch)"""
    code = "from llama_cpp import Llama; Llama(''); Llama('', 5); Llama('', n_threads=None, n_threads_batch=7)"
    assert worker(code, llama_cpp=library).stdout == "3 3\n5 3\n3 7\n"


def test_it_imports_nothing_early_and_leaves_the_path_clean(worker):
    code = "OURS = 'sitecustomize', '_cpulaunch_hook'\n"
    code += "import sys; print(sorted(name for name in sys.modules if not name.startswith(OURS)), sys.path)"
    assert worker(code, onnxruntime=OLD_ONNX).stdout == worker(code, "--no-python-hook").stdout


@pytest.mark.parametrize("name", ["json", "keyword"])  # json imports keyword.
def test_a_module_named_like_one_of_pythons_runs_only_when_the_program_imports_it(worker, name):
    code = f"import sys; print(sys.modules['_cpulaunch_hook.worker'].settings.log); import {name}"
    result = worker(code, **{name: "print('theirs')"})
    assert (result.stdout, result.stderr) == ("quiet\ntheirs\n", "")


@pytest.mark.parametrize("value", ["{record: Settings}", "[]", '{"record": "Closed"}', "\udcff"], ids=ascii)
def test_settings_that_a_wrapper_has_garbled_are_reported_once_and_the_program_runs(worker, value):
    result = worker("print('on')", "--", "env", f"{protocol.VARIABLE}={value}")
    assert (result.returncode, result.stdout) == (0, "on\n")
    assert result.stderr.count(f"cpulaunch: cannot read {protocol.VARIABLE}") == result.stderr.count("\n") == 1


def test_it_chains_to_the_users_sitecustomize(worker):
    result = worker("import sitecustomize; print(sitecustomize.mine)", sitecustomize="print('ran'); mine = 1")
    assert result.stdout == "ran\n1\n"


def test_the_users_broken_sitecustomize_is_reported_as_without_the_hook(worker):
    result = worker("print('on')", sitecustomize="import missing_module")
    assert (result.stdout, result.stderr) == ("on\n", worker("print('on')", "--no-python-hook").stderr)


@pytest.mark.parametrize("library", ["onnxruntime", "duckdb", "torch", "numba", "openvino", "llama_cpp"])
def test_a_library_that_it_does_not_understand_still_imports(worker, library):
    code = f"import {library} as m; print(m.value, type(m.__loader__).__name__)"
    result = worker(code, logging="--log-format=text", **{library: "value = 1"})
    assert (result.returncode, result.stdout) == (0, "1 SourceFileLoader\n")
    assert f"cannot size the pool of {library}" in result.stderr


def test_its_warnings_are_quiet_or_json_as_the_launchers_are(worker):
    assert worker("import duckdb", duckdb="").stderr == ""
    lines = [json.loads(line) for line in worker("import duckdb", logging="--log-format=json").stderr.splitlines()]
    assert [(line["level"], line["rank"]) for line in lines if line["event"] == "hook"] == [("warning", 0)]


def test_a_failing_import_keeps_its_own_error(worker):
    assert "KeyError: 'theirs'" in worker("import torch", torch="raise KeyError('theirs')").stderr


WRAPPERS = {
    "execl": "os.environ['PYTHONPATH'] = path; os.execl(command[0], *command)",
    "execvpe": "os.execvpe(command[0], command, {**os.environ, 'PYTHONPATH': path})",
    "subprocess": "subprocess.run(command, env={**os.environ, 'PYTHONPATH': path})",
    "subprocess with its own": "os.environ['PYTHONPATH'] = path; subprocess.call(command)",
}


@pytest.mark.parametrize("start", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrappers_sitecustomize_and_the_hook_both_run(worker, tmp_path, start):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent" / "sitecustomize.py").write_text("print('agent')")
    code = f"""
import os, subprocess, sys
path = "{tmp_path}/agent:" + os.environ["PYTHONPATH"]
command = [sys.executable, "-c", "import onnxruntime; onnxruntime.InferenceSession('')"]
{start}"""
    assert worker(code, onnxruntime=OLD_ONNX).stdout == "agent\n3 None\n"


def test_exec_and_subprocess_work_as_without_the_hook(worker):
    code = """
import inspect, os, pickle, subprocess
print(pickle.loads(pickle.dumps(os.execv)) is os.execv, os.execve in os.supports_fd)
print(inspect.signature(subprocess.Popen))
for env in {}, {"PYTHONPATH": "/a"}, {b"PYTHONPATH": b"/b"}:
    print(subprocess.check_output(["/usr/bin/env"], env=env))
try:
    os.execv("/no/such", ["x"])
except OSError as error:
    print(error, flush=True)
os.execve("/usr/bin/env", ["env"], env={"A": "1"})"""
    result = worker(code)
    assert (result.stdout, result.stderr) == (worker(code, "--no-python-hook").stdout, "")


def test_a_count_that_the_program_gives_openmp_reaches_the_variables_that_beat_it(worker):
    code = "import os; os.environ.update(OMP_NUM_THREADS='1', MKL_NUM_THREADS='2'); import numpy"
    report = "import os; print(os.environ['OPENBLAS_NUM_THREADS'], os.environ['MKL_NUM_THREADS'])"
    assert worker(code, numpy=report).stdout == "1 2\n"
    assert worker(code, "--env", "OPENBLAS_NUM_THREADS=3").stdout == "3 2\n"


def find_python(version):
    found = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python"))
    return found[0] if found else shutil.which(f"python{version}") or pytest.skip(f"needs Python {version}")


@pytest.mark.peers
@pytest.mark.parametrize("version", ["3.8", "3.15"])
@pytest.mark.parametrize("options", [(), ("--preload", "--strict")], ids=["exec", "fork"])
def test_workers_on_the_oldest_and_the_newest_python_share_a_port(launch, two_cpus, version, options):
    port = free_ports()
    running = launch("-n", 2, *options, "--", find_python(version), ROOT / "tests/support/http_server.py", port)
    running.expect("all 2 workers serve")
    assert len(answering_pids(port, 2)) == 2
    assert "warning" not in running.text


@pytest.mark.peers
@pytest.mark.parametrize("version", ["2.7", "3.6", "3.7", "3.8", "3.13", "3.15"])
def test_any_python_prints_nothing_and_runs_its_own_sitecustomize(tmp_path, version):
    python = find_python(version)
    command = "-q", "--supervise", python, "-B", "-c", "import socket, subprocess, ctypes; print('program')"
    for expected in "program\n", "theirs\nprogram\n":
        result = run("--env", f"PYTHONPATH={tmp_path}", *command)
        assert (result.stdout, result.stderr) == (expected, "")
        (tmp_path / "sitecustomize.py").write_text("print('theirs')")
