"""Installed away from the checkout, as a user would."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.load import get
from tests.support.running import ROOT, SERVE, free_ports, require

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_headline_command(launch, tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    if source == "wheel":
        subprocess.run([programs / "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
        url = next(tmp_path.glob("cpulaunch-*.whl")).as_uri()
    else:
        require("git")
        url = f"git+file://localhost{ROOT}"
    subprocess.run([programs / "pip", "install", "--quiet", f"cpulaunch[example] @ {url}"], check=True)
    assert list(tmp_path.glob("venv/lib/*/site-packages/cpulaunch/py.typed"))
    shutil.copy(SERVE, tmp_path)
    port = free_ports(4)
    env = {"PATH": f"{programs}:/usr/bin:/bin", "CPULAUNCH_BASE_PORT": str(port)}
    running = launch(
        "--ninstances", 4, "--", "python", "serve.py", program=programs / "cpulaunch", env=env, cwd=tmp_path
    )
    assert [json.loads(get(port + rank, "/embed?text=hi"))["rank"] for rank in range(4)] == [0, 1, 2, 3]
    running.signal(signal.SIGINT)
    assert running.finish() == 0
