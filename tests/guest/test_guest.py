"""Boot the emulated machine and run the `inside_*` tests on it.

Node 0 is CPUs 0-3,8-11, node 1 is 4-7,12-15, and siblings are N and N+8. Python is slow there, so a boot runs many.
"""

import compileall
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.guest import base_image
from tests.peers import native
from tests.peers.old_onnx import old_onnx_folder
from tests.support.running import ROOT

pytestmark = pytest.mark.guest

HERE = Path(__file__).parent


def in_guest(*tests, options=(), **env):
    compileall.compile_dir(ROOT / "cpulaunch", quiet=1)
    env |= {"CI": "true", "TEST_PATIENCE": 480, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    inside = [sys.executable, "-m", "pytest", "-q", "--assert=plain", "-l", "--tb=short", "-p", "no:cacheprovider"]
    inside += ["--durations=12", "--durations-min=3"]
    if os.environ.get("THOROUGH"):
        env["THOROUGH"] = 1
    command = ["env", *(f"{name}={value}" for name, value in env.items()), *inside, *(HERE / test for test in tests)]
    boot = [
        sys.executable,
        HERE / "numa-guest",
        "--timeout",
        "2400",
        *options,
        "--",
    ]
    result = subprocess.run([*boot, *command], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert re.search(r"\d+ passed", result.stdout)
    print(result.stdout)  # pytest's -rP shows where the minutes went.


def test_cgroups_v2():
    in_guest("inside_cgroups.py", "inside_memory.py", options=["--cgroup", "v2"])


def test_cgroups_v1():
    """Only the reading of memory differs from v2, so two of its tests stand for the rest unless THOROUGH is set."""
    some = ["the_limit_of_an_ancestor_is_read_without_the_page_cache"]
    some += ["a_count_that_cannot_fit_fails_once_with_the_figures"]
    memory = ["inside_memory.py"] if os.environ.get("THOROUGH") else [f"inside_memory.py::test_{name}" for name in some]
    in_guest("inside_cgroups.py", *memory, options=["--cgroup", "v1"])


@pytest.mark.thorough  # It takes a boot of its own, and the quick tier plans for such machines.
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_node_without_memory(version):
    in_guest("inside_memoryless.py", options=["--cgroup", version, "--memoryless-node"])


@pytest.mark.first_lane
def test_several_launches():
    in_guest("inside_sharing.py")


def test_scaling_and_libraries():
    native.openvino_folder()  # The guest has no network.
    folders = {"OLD_ONNX": old_onnx_folder(), "NATIVE_ONNX": native.onnx_programs()}
    in_guest(
        "inside_scaling.py",
        "inside_libraries.py",
        "inside_hidden_cpus.py",
        "inside_preload.py",
        "inside_mirror.py",
        **folders,
    )


@pytest.mark.first_lane
def test_docker(tmp_path):
    subprocess.run(["apt-get", "download", "docker.io", "containerd", "runc", "tini"], cwd=tmp_path, check=True)
    for package in tmp_path.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, tmp_path / "docker"], check=True)
    programs = native.onnx_programs()
    base_image.build(tmp_path, mounted=[programs / "node", native.onnx_library(programs)])
    in_guest("inside_docker.py", DOCKER_FILES=tmp_path, NATIVE_ONNX=programs)
