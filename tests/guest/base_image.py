"""A base image for examples/Dockerfile. None can be pulled in the guest, so it is made of this machine's files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PYTHON = Path(os.path.realpath(sys.executable))
# pip finds everything installed already, since the guest has no network.
SETTINGS = (
    f"PATH={PYTHON.parent}:/usr/local/bin:/usr/bin:/bin",
    "PYTHONPATH=/packages",
    "PIP_NO_INDEX=1",
    "PIP_NO_BUILD_ISOLATION=0",
)
_UNNEEDED = "site-packages", "test", "tests", "config-*", "idlelib", "*.opt-?.pyc", "EXTERNALLY-MANAGED"


def build(folder):
    """Write `folder`/base.tar: a shell, numactl, taskset, this Python and the project's dependencies."""
    root, stdlib = folder / "base", sysconfig.get_path("stdlib")
    shutil.copytree(stdlib, root / stdlib[1:], ignore=shutil.ignore_patterns(*_UNNEEDED))
    packages = "pip", "hatchling", "click", "psutil", "py-cpuinfo", "numpy"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", root / "packages", *packages], check=True)
    for tests in list(root.glob("packages/**/tests")):
        shutil.rmtree(tests, ignore_errors=True)
    programs = [str(PYTHON), "/bin/sh", *map(shutil.which, ("numactl", "taskset", "true"))]
    needs = subprocess.run(["ldd", *programs, *root.rglob("*.so")], capture_output=True, text=True).stdout
    for path in {*programs, *re.findall(r"(/\S+) \(0x", needs)}:
        if not path.startswith(str(root)):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
    python3 = root / str(PYTHON.with_name("python3"))[1:]
    if not python3.exists():
        python3.symlink_to(PYTHON.name)
    (root / "tmp").mkdir(exist_ok=True)
    subprocess.run(["tar", "-C", root, "-cf", folder / "base.tar", "."], check=True)
