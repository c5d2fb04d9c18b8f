import os
import re
import shlex
import subprocess
import sys

import pytest

from cpulaunch.core.cpuset import CpuSet
from tests.guest.cgroups import Cgroup
from tests.support.running import ROOT, parse_reports, run, run_json

POOLS = sys.executable, str(ROOT / "tests" / "peers" / "pools.py")


@pytest.mark.parametrize(
    "path", [os.environ.get("OLD_ONNX"), pytest.param("", marks=pytest.mark.thorough)], ids=["1.19.2", "current"]
)
def test_onnx_runtime_in_a_cpuset(path):
    enter, env = Cgroup("4-7").enter, {"PYTHONPATH": path}
    alone = subprocess.run([*enter, *POOLS, "onnxruntime"], env=os.environ | env, capture_output=True, text=True)
    assert "pthread_setaffinity_np failed" in alone.stderr
    assert parse_reports(alone.stdout)[0]["onnxruntime"] == 8

    launched = run("-n", 2, "--confine", "off", *POOLS, "onnxruntime", env=env, before=enter)
    assert "affinity" not in launched.stderr
    workers = parse_reports(launched.stdout)
    assert [(worker["onnxruntime"], worker["masks"]) for worker in workers] == [(2, [[4, 5]]), (2, [[6, 7]])]
    assert (workers[0]["onnxruntime version"] == "1.19.2") == bool(path)


@pytest.mark.thorough  # CI has the quota's plan in inside_cgroups.py, and the pools in the peers tier.
def test_libraries_follow_the_quota_and_not_the_mask():
    result = run(*POOLS, "numpy", "onnxruntime", "torch", before=Cgroup(quota=3).enter)
    (worker,) = parse_reports(result.stdout)
    assert [worker[name] for name in ("numpy", "onnxruntime", "torch", "torch inter-op")] == [3] * 4
    assert worker["masks"] == [list(range(16))]


# Starting run_cpu takes half a minute here, so one process plans every line, and reports what it would have started.
RUN_CPU = """
import shlex, sys
from torch.backends.xeon import run_cpu
class Started:
    def wait(self, *args, **kwargs): pass
def start_processes(**details):
    print(*(shlex.join([details["entrypoint"], *words]) for words in details["args"].values()), sep=" ; ", flush=True)
    return Started()
run_cpu.start_processes = start_processes
for line in sys.argv[1:]:
    parser = run_cpu.ArgumentParser()
    run_cpu.create_args(parser)
    run_cpu.main(parser.parse_args([*shlex.split(line), "--no-python", "true"]))
"""


@pytest.mark.thorough  # It imports torch, which takes minutes here.
def test_the_migration_pages_table_against_the_real_run_cpu():
    rows = re.findall(r"^\| `run_cpu(.*?)` \| (.+?) \| (.+?) \|", (ROOT / "docs" / "migration.md").read_text(), re.M)
    theirs = subprocess.run([sys.executable, "-c", RUN_CPU, *(row[0] for row in rows)], capture_output=True, text=True)
    assert len(theirs.stdout.splitlines()) == len(rows) > 10, theirs.stderr
    wrong = []
    for (line, their_cpus, our_cpus), started in zip(rows, theirs.stdout.splitlines(), strict=True):
        plan = run_json(*shlex.split(line), "--backend", "none", "--dry-run", "--json")
        ours = " / ".join(str(CpuSet(worker["cpus"])) for worker in plan["workers"] if worker["start"])
        found = " / ".join(str(CpuSet.parse(cpus)) for cpus in re.findall(r"-[Cc] (\S+)", started))
        if (found, ours) != (their_cpus, our_cpus.replace("the same", their_cpus)):
            wrong.append((line, found, ours))
    assert not wrong, wrong
