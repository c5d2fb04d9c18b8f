"""A base image for examples/Dockerfile. None can be pulled in the guest, so it is made of this machine's files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.running import ROOT

PYTHON = Path(os.path.realpath(sys.executable))
# pip finds everything installed already, since the guest has no network.
SETTINGS = (
    f"PATH={PYTHON.parent}:/usr/local/bin:/usr/sbin:/usr/bin:/bin",
    "PYTHONPATH=/packages",
    "PIP_NO_INDEX=1",
    "PIP_NO_BUILD_ISOLATION=0",
)
_UNNEEDED = "site-packages", "test", "tests", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc", "EXTERNALLY-MANAGED"


def _printed(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _compiler():
    """Return the programs, and the other files, that it takes to compile the project's libraries."""
    programs = [shutil.which(_printed("cc", f"-print-prog-name={name}").strip()) for name in ("cc1", "collect2")]
    programs += map(shutil.which, ("cc", "as", "ld"))
    source = ROOT / "cpulaunch" / "native" / "hide_cpus.c"
    headers = re.findall(r"/usr/\S+", _printed("cc", "-O2", "-M", *source.parent.glob("*.c")))
    with tempfile.NamedTemporaryFile() as output:
        linked = _printed("cc", "-shared", "-fPIC", "-Wl,--trace", "-o", output.name, source, "-ldl").split()
    plugin = _printed("cc", "-print-file-name=liblto_plugin.so").strip()
    return programs, [os.path.normpath(path) for path in (*headers, *linked, plugin) if os.path.exists(path)]


def build(folder, mounted=()):
    """Write `folder`/base.tar: a shell, numactl, taskset, HAProxy, a compiler, this Python and our dependencies.

    It also gets the system libraries of the programs that will be `mounted` into it.
    """
    root, stdlib = folder / "base", sysconfig.get_path("stdlib")
    shutil.copytree(stdlib, root / stdlib[1:], ignore=shutil.ignore_patterns(*_UNNEEDED))
    packages = "pip==26.3.1", "hatchling", "click", "psutil", "py-cpuinfo", "numpy"
    install = "install", "-q", "--constraint", ROOT / "tests" / "peers" / "requirements.txt"
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", root / "packages", *packages], check=True)
    for tests in list(root.glob("packages/**/tests")):
        shutil.rmtree(tests, ignore_errors=True)
    programs = [str(PYTHON), "/bin/sh", *map(shutil.which, ("numactl", "taskset", "true")), "/usr/sbin/haproxy"]
    tools, their_files = _compiler()
    programs += tools
    needs = subprocess.run(["ldd", *programs, *mounted, *root.rglob("*.so")], capture_output=True, text=True).stdout
    for path in {*programs, *their_files, *re.findall(r"(/\S+) \(0x", needs)}:
        if not path.startswith(str(root)):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
    python3 = root / str(PYTHON.with_name("python3"))[1:]
    if not python3.exists():
        python3.symlink_to(PYTHON.name)
    (root / "tmp").mkdir(exist_ok=True)
    subprocess.run(["tar", "--record-size=1M", "-C", root, "-cf", folder / "base.tar", "."], check=True)
