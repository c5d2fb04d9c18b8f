"""Proportional set size, in `ps` and in a trial."""

import os
import subprocess
import sys

from cpulaunch.bench.trial import memory
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.core.model import Machine
from cpulaunch.diagnosis import usage
from cpulaunch.host import processes
from tests.support.running import run_json

SHARING = "import os, sys; held = b'x' * (64 << 20); os.fork() and print(flush=True); sys.stdin.read()"


def test_ps_counts_shared_pages_once():
    with subprocess.Popen([sys.executable, "-c", SHARING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = run_json("ps", "--json", parent.pid)["workers"]
    assert sum(worker["memory_bytes"] for worker in workers) > 128 << 20
    assert 64 << 20 < sum(worker["pss_bytes"] for worker in workers) < 96 << 20


def test_a_process_whose_pages_are_hidden_has_no_pss(monkeypatch):
    read = processes.read
    monkeypatch.setattr(processes, "read", lambda pid, name: b"" if "maps" in name else read(pid, name))
    assert usage.proportional_bytes([os.getpid()]) is None


def test_a_costly_reading_is_repeated_rarely(monkeypatch):
    clock, readings = [1000.0], []

    def costly(members):
        readings.append(clock[0])
        clock[0] += 0.05
        return 1

    monkeypatch.setattr(memory.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(memory.time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(processes, "tree", lambda pid, everyone: [pid, pid + 1])
    monkeypatch.setattr(processes, "resident_bytes", lambda pid: 2 ** int(clock[0] - 999))
    monkeypatch.setattr(processes, "table", list)
    monkeypatch.setattr(usage, "proportional_bytes", costly)
    peak = memory.PeakMemory(os.getpid(), Machine(CpuSet(), CpuSet(), ()))
    for _ in range(600):
        peak.update()
        clock[0] += 0.1
    assert 10 <= len(readings) <= 12  # 1% of a minute
