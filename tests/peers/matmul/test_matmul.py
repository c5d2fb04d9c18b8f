"""`--matmul onednn` on the real torch, on any x86-64 CPU. The cases are in `cases.py`."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.running import PATIENCE, run

pytestmark = pytest.mark.peers
CASES = Path(__file__).with_name("cases.py")
ONEDNN = "--matmul", "onednn"
NOTE = "note: oneDNN multiplies"
MODEL = """
import os, torch
torch.nn.Linear(512, 512)(torch.ones(64, 512))
"""


def outcomes(*names):
    result = run(*ONEDNN, "--threads", 1, sys.executable, CASES, *names, timeout=10 * PATIENCE)
    assert result.returncode == 0, result.stderr
    return dict(map(json.loads, result.stdout.splitlines())), result.stderr


@pytest.fixture(scope="module")
def quick_cases():
    return outcomes()


@pytest.mark.parametrize("name", re.findall(r"^@case\ndef (\w+)", CASES.read_text(), re.MULTILINE))
def test_it_does_no_harm(quick_cases, name):
    assert quick_cases[0][name] == "passed", quick_cases[0][name]


@pytest.mark.parametrize("reason", ["too small to gain", "test product was wrong", "cannot use oneDNN in this torch"])
def test_the_user_is_told_when_onednn_is_given_up(quick_cases, reason):
    assert quick_cases[1].count(reason) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["compiled", "exported", "exported_to_onnx"])
def test_it_does_no_harm_to_compilers(name):
    outcome = outcomes(name)[0][name]
    assert outcome == "passed", outcome


def test_preloaded_workers_use_onednn_and_one_of_them_says_so(two_cpus, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    options = "-n", 2, "--preload", "--strict", "--prefix", "--env", "ONEDNN_VERBOSE=1"
    result = run(*ONEDNN, *options, tmp_path / "model.py", timeout=4 * PATIENCE)
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"^\[(\d)\].*,exec,.*(?:mb64ic512|64x512)", result.stdout, re.MULTILINE)) == ["0", "1"]
    assert result.stderr.count(NOTE) == 1
