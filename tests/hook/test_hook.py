"""The worker hook, against stand-ins for the libraries. The peers tier has the real ones."""

import sys

import pytest

from tests.support.running import run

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
    def started(code, *options, **modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(source)
        return run("-q", "--threads", 3, "--env", f"PYTHONPATH={tmp_path}", *options, sys.executable, "-c", code)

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


def test_it_imports_nothing_early_and_leaves_the_path_clean(worker):
    code = "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}), sys.path)"
    assert worker(code, onnxruntime=OLD_ONNX).stdout == worker(code, "--no-python-hook").stdout


def test_it_chains_to_the_users_sitecustomize(worker):
    result = worker("import sitecustomize; print(sitecustomize.mine)", sitecustomize="print('ran'); mine = 1")
    assert result.stdout == "ran\n1\n"


def test_the_users_broken_sitecustomize_is_reported_as_without_the_hook(worker):
    result = worker("print('on')", sitecustomize="import missing_module")
    assert (result.stdout, result.stderr) == ("on\n", worker("print('on')", "--no-python-hook").stderr)


@pytest.mark.parametrize("library", ["onnxruntime", "duckdb", "torch"])
def test_a_library_that_it_does_not_understand_still_imports(worker, library):
    result = worker(f"import {library} as m; print(m.value, type(m.__loader__).__name__)", **{library: "value = 1"})
    assert (result.returncode, result.stdout) == (0, "1 SourceFileLoader\n")
    assert f"cannot size the pool of {library}" in result.stderr


def test_a_failing_import_keeps_its_own_error(worker):
    assert "KeyError: 'theirs'" in worker("import torch", torch="raise KeyError('theirs')").stderr
