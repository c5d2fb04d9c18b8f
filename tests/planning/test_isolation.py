"""Plans and reports on machines with isolated CPUs."""

import pytest

from cpulaunch.core.cpuset import CpuSet, RankSet
from cpulaunch.core.model import Request
from cpulaunch.errors import UsageError
from cpulaunch.planning.allocator import allocate
from tests.support.machines import files, machine, write
from tests.support.running import run, run_json

HALF = machine((8,), smt=1, isolated=CpuSet.parse("4-7"))
WITH_SIBLINGS = machine(isolated=CpuSet.parse("4-7,12-15"))


@pytest.mark.parametrize(
    ("host", "asked", "hint"),
    [
        (HALF, Request(2), "--core-list 0-3 avoids them, or --ninstances 8 runs one thread per worker"),
        (HALF, Request(5), "--ninstances 8 runs one thread per worker"),
        (HALF, Request(2, 4), "--ninstances 8 --ncores-per-instance 1 runs one thread per worker"),
        (HALF._replace(allowed=HALF.isolated), Request(), "--ninstances 4 runs one thread per worker"),
        (HALF, Request(2, 4, ranks=RankSet({1})), "use --threads 1, so that each worker needs only one CPU"),
        (WITH_SIBLINGS, Request(2), "--core-list 0-3 avoids them, or --ninstances 8 runs one thread per worker"),
    ],
)
def test_the_warning_names_what_works(host, asked, hint):
    (note,) = [note for note in allocate(host, asked).notes if note.warning]
    assert (note.code, note.hint) == ("isolated-cpus", hint)
    with pytest.raises(UsageError, match="isolated"):
        allocate(host, asked._replace(strict=True))


@pytest.mark.parametrize("asked", [Request(8), Request(1, 4), Request(2, threads=1), Request(2, ranks=RankSet({0}))])
def test_no_warning_where_each_thread_has_a_cpu(asked):
    assert allocate(HALF, asked).notes == ()


@pytest.mark.parametrize(("allowed", "warning"), [("0-7", True), ("0-3", False)])
def test_doctor_reports_them_even_if_no_worker_would_run_there(tmp_path, allowed, warning):
    root = write(tmp_path, files(HALF), {"proc/self/status": f"Cpus_allowed_list: {allowed}"})
    report = run_json("doctor", "--json", "--sysroot", root)
    assert report["topology"]["isolated"] == [4, 5, 6, 7]
    assert [(note["code"], note["warning"]) for note in report["findings"]] == [("isolated-cpus", warning)]
    assert "CPUs 4-7 are isolated" in run("doctor", "--sysroot", root).stdout
