"""Installed away from the checkout, as a user would."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys

import numpy
import psutil
import pytest

from tests.support.load import answering_pids, get
from tests.support.running import ROOT, SERVE, UNPRIVILEGED, assert_refused, free_ports, require, thread_masks

pytestmark = pytest.mark.peers

HEADLINE = "--ninstances", 4, "--", "python", "serve.py"
PINNED = {"PIP_CONSTRAINT": (ROOT / "tests" / "peers" / "requirements.txt").as_uri()}


def pip(python, *arguments, **env):
    """Run this environment's pip for another Python, which saves installing a pip there."""
    command = sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments
    subprocess.run(command, env=os.environ | PINNED | env, check=True)


def install(folder, source):
    """Return the bin folder of a new environment that holds cpulaunch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    programs = folder / "venv" / "bin"
    if source == "wheel":
        pip(programs / "python", "wheel", "--no-deps", "-w", folder, ROOT)
        url = next(folder.glob("cpulaunch-*.whl")).as_uri()
    else:
        require("git")
        url = f"git+file://localhost{ROOT}"
    pip(programs / "python", "install", f"cpulaunch[example] @ {url}")
    assert list(folder.glob("venv/lib/*/site-packages/cpulaunch/py.typed"))
    return programs


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), "wheel")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_headline_command(launch, tmp_path, from_wheel, source):
    programs = from_wheel if source == "wheel" else install(tmp_path, source)
    shutil.copy(SERVE, tmp_path)
    port = free_ports()
    env = {"PATH": f"{programs}:/usr/bin:/bin", "PORT": str(port)}
    running = launch(*HEADLINE, program=programs / "cpulaunch", env=env, cwd=tmp_path)
    pids = answering_pids(port, 4, "/embed?text=hi")
    assert sorted(psutil.Process(pid).environ()["CPULAUNCH_WORKER_RANK"] for pid in pids) == list("0123")
    running.signal(signal.SIGINT)
    assert running.finish() == 0


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_a_real_minilm_server_answers_from_four_pinned_workers(launch, tmp_path, from_wheel, two_cpus, framework):
    shutil.copy(ROOT / "tests" / "peers" / "servers" / "minilm.py", tmp_path / "serve.py")
    subprocess.run([sys.executable, "serve.py", "only-download"], cwd=tmp_path, check=True)
    port = free_ports()
    running = launch(*HEADLINE, framework, port, program=from_wheel / "cpulaunch", cwd=tmp_path, before=UNPRIVILEGED)
    running.expect("all 4 workers serve")
    masks = sorted(mask for pid in answering_pids(port, 4, "/embed/cat") for mask in thread_masks(pid))
    assert masks == [(cpu,) for cpu in two_cpus for _ in range(2)]
    cat, kitten, tax = (json.loads(get(port, f"/embed/{word}"))["embedding"] for word in ("cat", "kitten", "tax"))
    assert numpy.dot(cat, kitten) > numpy.dot(cat, tax) + 0.2


def test_the_wheel_holds_the_library_and_names_its_platform(from_wheel):
    (wheel,) = from_wheel.parents[1].glob("cpulaunch-*.whl")
    assert wheel.name.endswith(f"-py3-none-linux_{platform.machine()}.whl")
    command = from_wheel / "cpulaunch", "--hide-other-cpus", "--threads", "37", "getconf", "_NPROCESSORS_ONLN"
    assert subprocess.run(command, capture_output=True, text=True).stdout == "37\n"


def test_without_a_compiler_only_the_flag_is_lost(tmp_path):
    pip(sys.executable, "wheel", "--no-deps", "-w", tmp_path, ROOT, CC="/missing/cc")
    (wheel,) = tmp_path.glob("cpulaunch-*-py3-none-any.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    assert not list(tmp_path.rglob("*.so"))

    def installed(*words):
        return subprocess.run([sys.executable, "-m", "cpulaunch", *words], cwd=tmp_path, capture_output=True, text=True)

    assert installed("true").returncode == 0
    assert_refused(installed("--hide-other-cpus", "true"), "C compiler")
    assert "C compiler" in installed("doctor").stdout
