"""Real cgroups, v1 or v2, in the guest."""

import os
import tempfile
from pathlib import Path

TOP = Path("/sys/fs/cgroup")


class Cgroup:
    def __init__(self, cpus="0-15", mems="0-1", quota=None, memory=None):
        assert Path("/run/job/script").exists(), "these tests change cgroups, so they run only in the guest"
        self.v2 = (TOP / "cgroup.controllers").exists()
        name = os.path.basename(tempfile.mkdtemp())
        self.folders = {kind: TOP / ("" if self.v2 else kind) / name for kind in ("cpuset", "cpu", "memory")}
        for folder in self.folders.values():
            folder.mkdir(exist_ok=True)
        self.write("cpuset.mems", mems)
        self.write("cpuset.cpus", cpus)
        if quota:
            self.set_quota(quota)
        if memory:
            self.write("memory.max" if self.v2 else "memory.limit_in_bytes", memory)

    def write(self, name, value):
        (self.folders[name.partition(".")[0]] / name).write_text(str(value))

    @property
    def oom_kills(self):
        counters = (self.folders["memory"] / ("memory.events" if self.v2 else "memory.oom_control")).read_text().split()
        return int(counters[counters.index("oom_kill") + 1])

    def set_quota(self, cpus):
        self.write("cpu.max" if self.v2 else "cpu.cfs_quota_us", round(cpus * 100000))

    @property
    def enter(self):
        """The words that run a command inside."""
        moves = "".join(f"echo $$ >{folder}/cgroup.procs; " for folder in set(self.folders.values()))
        return "sh", "-ec", moves + 'exec "$@"', "sh"
