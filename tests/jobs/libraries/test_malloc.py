"""What malloc keeps in a worker."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import assert_refused, run

pytestmark = pytest.mark.slow
ALLOCATE = sys.executable, str(Path(__file__).with_name("allocate.py"))
KEEP = "--memory-allocator", "keep"


def figure(steps, *options, **env):
    return int(run(*options, *ALLOCATE, *steps.split(), env=env).stdout)


@pytest.mark.parametrize("pattern", ["threads", "holes"])
def test_by_default_a_program_keeps_no_more_than_without_the_launcher(tmp_path, pattern):
    (tmp_path / "torch.py").touch()
    bare = int(subprocess.check_output([*ALLOCATE, pattern, "resident"]))
    assert figure(f"torch {pattern} resident", PYTHONPATH=str(tmp_path)) <= bare + 16


def test_keep_has_a_thread_reuse_its_memory():
    assert figure("faults", *KEEP) < 20 < figure("faults")


def test_keep_bounds_the_ends_of_all_threads_heaps_together():
    assert figure("threads resident", *KEEP) <= 256


@pytest.mark.parametrize(
    "theirs", [{"MALLOC_MMAP_THRESHOLD_": "131072"}, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072"}], ids=str
)
def test_the_users_own_tunable_wins(theirs):
    assert figure("holes resident", *KEEP, **theirs) < 64


def test_keep_cannot_tune_another_allocator():
    assert_refused(run(*KEEP, "--env", "LD_PRELOAD=libmimalloc.so", "true"), "conflicts")
