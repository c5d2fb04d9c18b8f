"""A child cgroup with a CPU quota, made for one arm of a benchmark and removed after it."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot


@contextlib.contextmanager
def one_cpu() -> Iterator[list[str]]:
    """Yield the words that run a command in the new cgroup. Raises OSError where none can be made."""
    parents = Cgroups(Sysroot()).folders("cpu")
    if not parents:
        raise OSError("no cgroup has the cpu controller")
    group = Path(tempfile.mkdtemp(prefix="cpulaunch-benchmark-", dir=parents[0]))
    try:
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text("100000 100000")
        else:
            (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        deadline = time.monotonic() + 10
        while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        group.rmdir()
