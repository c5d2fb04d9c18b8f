"""The pages of the manual, and a way to run their commands."""

import re
import subprocess
import sys

import pytest

from tests.support.running import PATIENCE, ROOT, require

TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
# A new network namespace has its loopback down. The ioctl is SIOCSIFFLAGS, with IFF_UP.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def run_block(command, folder):
    """Ports and running launches are the block's own, and whatever it leaves running ends with it."""
    alone = require("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    result = subprocess.run(
        [*alone, sys.executable, "-c", WITH_LOOPBACK, *command],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stdout
    return result.stdout


def shell(code):
    """A benchmark gets one round of little work."""
    code = code.replace("cpulaunch bench", "cpulaunch bench --rounds 1 --warmup 0").replace("range(200)", "range(2)")
    return "bash", "-ec", f"{code}\nwait"


def _shape(line):
    """Leave out what differs between machines: numbers, column widths and the backend."""
    line = re.sub(
        r"\((numactl|taskset|syscall)\)|numactl .* -- |taskset \S+ \S+ |,? memory node \d+|node \d+", "", line
    )
    return re.sub(r"\d+", "0", line).split()


def check_console(code, folder):
    """Run the commands of a `console` block, and check that they print each line that it shows."""
    lines = code.replace("\\\n", "").splitlines()
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    shown = [line for line in lines if not line.startswith("$ ") and line not in ("", "...")]
    printed = run_block(shell("\n".join(commands)), folder)
    if commands[0].startswith("cpulaunch bench"):  # The bars and the verdict depend on the machine.
        assert re.search(r"^arm +wall time .*\ndefault .*\nomp1 .*\npinned ", printed, re.M), printed
    else:
        assert [line for line in shown if _shape(line) not in map(_shape, printed.splitlines())] == [], printed
