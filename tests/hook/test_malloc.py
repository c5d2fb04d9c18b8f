"""What malloc keeps in a worker, with a stand-in for torch. The peers tier has the real one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import require, run

pytestmark = pytest.mark.slow
ALLOCATE = sys.executable, str(Path(__file__).with_name("allocate.py"))
BOUND = 256
FEW_FAULTS = 20
TORCH = """
class _C:
    fork = None
    class ScriptFunction: __call__ = None
    class ScriptMethod: __call__ = None
get_num_interop_threads = set_num_interop_threads = print
"""


@pytest.fixture
def launched(tmp_path):
    (tmp_path / "torch.py").write_text(TORCH)
    return lambda *words, **env: run(*words, env=env | {"PYTHONPATH": str(tmp_path)})


@pytest.fixture
def figure(launched):
    def printed(steps, *options, **env):
        result = launched("-q", *options, *ALLOCATE, *steps.split(), **env)
        assert (result.returncode, result.stderr) == (0, "")
        return int(result.stdout)

    return printed


@pytest.mark.parametrize("pattern", ["threads", "holes"])
def test_a_program_without_torch_keeps_no_more_than_without_the_launcher(figure, pattern):
    assert figure(f"{pattern} resident") <= int(subprocess.check_output([*ALLOCATE, pattern, "resident"])) + 16


def test_with_torch_a_thread_reuses_its_memory(figure):
    assert figure("torch faults") < FEW_FAULTS < figure("torch faults", "--memory-allocator", "default")


def test_with_torch_the_bound_holds_for_all_threads_together(figure):
    assert figure("torch threads resident") <= BOUND


def test_threads_that_have_their_own_heaps_already_prevent_the_tuning(launched):
    result = launched(*ALLOCATE, "threads", "torch", "faults")
    assert int(result.stdout) > FEW_FAULTS
    assert "malloc is not tuned for torch" in result.stderr


@pytest.mark.parametrize(
    "theirs",
    [
        "MALLOC_TRIM_THRESHOLD_=131072",
        "MALLOC_ARENA_MAX=2",
        "MALLOC_TOP_PAD_=1",
        "GLIBC_TUNABLES=glibc.malloc.mxfast=0",
    ],
)
def test_whoever_tunes_malloc_gets_none_of_ours(figure, theirs):
    name, value = theirs.split("=", 1)
    assert figure("torch holes resident", **{name: value}) < 64
    assert figure("torch holes resident", "env", theirs) < 64


def test_nor_does_a_program_that_calls_mallopt(figure):
    assert figure("mallopt torch holes resident") < 64


def test_nor_does_one_with_another_malloc(figure, tmp_path):
    source = "void *__libc_malloc(unsigned long); void *malloc(unsigned long n) { return __libc_malloc(n); }"
    library = tmp_path / "unheard-of.so"
    subprocess.run([require("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    assert figure("torch holes resident", "--env", f"LD_PRELOAD={library}") < 64


def test_an_inner_launch_can_turn_it_off(figure):
    assert figure("torch faults", "--", "cpulaunch", "-q", "--memory-allocator", "default") > FEW_FAULTS


def test_no_worker_is_given_huge_pages_or_any_other_tunable(launched):
    assert launched("printenv", "GLIBC_TUNABLES", GLIBC_TUNABLES="").stdout == "\n"


def test_it_starts_no_thread_that_would_trouble_a_fork(launched):
    assert launched(sys.executable, "-c", "import os, torch; print(len(os.listdir('/proc/self/task')))").stdout == "1\n"
