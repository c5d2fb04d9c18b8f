"""Under gVisor, as on Cloud Run and GKE Sandbox."""

import os
import subprocess
import sys

import pytest

from tests.support.installing import own_folder
from tests.support.running import CPULAUNCH, PATIENCE, ROOT

pytestmark = pytest.mark.peers

SCENARIO = """
import signal, sys
from tests.support.load import Load
from tests.support.running import Launch
running = Launch(["-n", 2, *sys.argv[1:], sys.executable, "tests/support/http_server.py", 8000])
running.expect("all 2 workers serve")
with Load(8000) as load:
    load.wait_for_workers(2)
    load.wait_for_answers(100)
running.signal(signal.SIGTERM)
print(load.lost, load.refused, running.finish(), running.text.count("cannot steer"))"""


@pytest.fixture(scope="module")
def sandboxed():
    with own_folder("gvisor") as folder:
        if not (folder / "usr").exists():
            folder.mkdir(exist_ok=True)
            subprocess.run("apt-get download -qq runsc && dpkg -x runsc_*.deb .", shell=True, cwd=folder, check=True)
    runsc = [folder / "usr/bin/runsc", "--network=none", "--ignore-cgroups", *(["--rootless"] if os.geteuid() else [])]
    details = {"capture_output": True, "text": True, "cwd": ROOT, "timeout": 4 * PATIENCE}
    return lambda *command: subprocess.run([*runsc, "do", *command], stdin=subprocess.DEVNULL, **details)


def test_workers_start_and_end(sandboxed):
    result = sandboxed(CPULAUNCH, "-n", "2", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (0, "ran\nran\n"), result.stderr


@pytest.mark.parametrize("options", [[], ["--listen", "127.0.0.1:8000"]], ids=["no flag", "--listen"])
def test_workers_share_a_port_and_every_request_is_answered(sandboxed, options):
    result = sandboxed(sys.executable, "-c", SCENARIO, *options)
    assert result.stdout == "0 0 143 1\n", result.stderr
