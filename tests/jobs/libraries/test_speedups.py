"""Which workers get oneDNN and huge pages."""

import json
import os
import sys
from pathlib import Path

import pytest

from cpulaunch.hook import protocol
from cpulaunch.host.machine import HUGE_PAGES
from tests.support import machines
from tests.support.running import assert_refused, run, run_json

AVX512 = "avx2 avx512f avx512bw avx512dq avx512vl"
TUNABLE = "glibc.malloc.hugetlb=1"
# The hook asks for `torch.library` only if it is to use oneDNN. This torch lacks all that it needs.
OLD_TORCH = "def __getattr__(name):\n    name == 'library' and print('asked')\n    raise AttributeError(name)"


def host(folder, vendor="AuthenticAMD", flags=AVX512, mode="always [madvise] never"):
    files = {"proc/cpuinfo": f"processor : 0\nvendor_id : {vendor}\nflags : {flags}", HUGE_PAGES[1:]: mode}
    return machines.write(folder, machines.files(machines.machine((2,))), files)


def planned(root, *options):
    """Return whether the hook is told to use oneDNN, and the tunables that the launcher sets."""
    plan = run_json("--sysroot", root, "--dry-run", "--json", *options)
    env = plan["workers"][0]["env"]
    got = protocol.settings_in(env).onednn, env.get("GLIBC_TUNABLES", "")
    assert (got[0], TUNABLE in got[1]) == tuple(one["on"] for one in plan["speedups"].values())
    return got


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({}, (True, TUNABLE)),
        ({"vendor": "GenuineIntel", "mode": "[always] madvise never"}, (False, "")),
        ({"flags": "avx2", "mode": "always madvise [never]"}, (False, "")),
        ({"vendor": "", "mode": None}, (False, "")),
    ],
)
def test_the_machine_decides(tmp_path, details, expected):
    assert planned(host(tmp_path, **details)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--plain", (False, "")),
        ("--no-python-hook", (False, TUNABLE)),
        ("--matmul default --huge-pages off", (False, "")),
        ("--preload", (True, "")),
        ("--env MKL_CBWR=AUTO --env LD_PRELOAD=libjemalloc.so", (False, "")),
        ("--env GLIBC_TUNABLES=glibc.malloc.hugetlb=0", (True, "glibc.malloc.hugetlb=0")),
    ],
)
def test_the_options_decide(tmp_path, options, expected):
    assert planned(host(tmp_path), *options.split()) == expected


def test_a_dump_carries_what_decides_and_doctor_shows_it(tmp_path):
    dump = tmp_path / "dump.tar.gz"
    assert run("topology", "--sysroot", host(tmp_path / "host"), "--dump", dump).returncode == 0
    assert "matmul: oneDNN" in run("--sysroot", dump, "--dry-run").stdout
    report = run_json("doctor", "--sysroot", dump, "--json")
    assert (report["cpu"]["vendor"], [one["on"] for one in report["speedups"].values()]) == ("AuthenticAMD", [True] * 2)


@pytest.mark.parametrize("flag", ["--plain", "--no-python-hook"])
def test_onednn_needs_the_hook(flag):
    assert_refused(run("--matmul", "onednn", flag, "true"), "conflicts")


def test_an_old_torch_is_left_alone_and_a_plain_launch_inside_a_worker_inherits_nothing(tmp_path):
    (tmp_path / "torch.py").write_text(OLD_TORCH)
    outer, program = ("-q", "--matmul", "onednn", "--"), (sys.executable, "-c", "import torch")
    assert run(*outer, *program, cwd=tmp_path).stdout == "asked\n"
    inner = run(*outer, sys.executable, "-m", "cpulaunch", "--plain", "--", *program, cwd=tmp_path)
    assert (inner.returncode, inner.stdout) == (0, "")


def test_a_worker_is_given_huge_pages_where_the_kernel_waits_to_be_asked():
    # Python 3.15 asks for huge pages for its own objects, so only what this malloc adds counts.
    program = """
import ctypes
def advised(): return [line for line in open('/proc/self/smaps') if ' hg' in line or line.startswith('Size')]
def size(lines): return sum(int(one.split()[1]) for one, after in zip(lines, lines[1:]) if ' hg' in after)
before = size(advised())
ctypes.CDLL(None).malloc(64 << 20)
print(size(advised()) - before > 60 << 10)"""
    is_on = run_json("--dry-run", "--json")["speedups"]["huge_pages"]["on"]
    assert not is_on or "[madvise]" in Path(HUGE_PAGES).read_text()
    assert run(sys.executable, "-c", program).stdout == f"{is_on}\n"
    assert run("--huge-pages", "off", sys.executable, "-c", program).stdout == "False\n"


@pytest.mark.slow
def test_only_the_pinned_arms_of_bench_get_the_speedups(tmp_path):
    report = f"echo $CPULAUNCH_WORKER_THREADS,$GLIBC_TUNABLES,${protocol.VARIABLE} >> {tmp_path}/seen"
    options = "--matmul", "onednn", "--rounds", 1, "--warmup", 0, "--peer", f"theirs={report}"
    assert run("bench", *options, "--", "sh", "-c", report).returncode == 0
    seen = [line.split(",", 2) for line in (tmp_path / "seen").read_text().splitlines()]
    assert {bool(threads) for threads, _, _ in seen} == {True, False}
    for threads, tunables, hook in seen:
        assert json.loads(hook or "{}").get("onednn", False) == bool(threads)
        assert threads or tunables == os.environ.get("GLIBC_TUNABLES", "")


@pytest.mark.slow
def test_tune_tries_the_other_matrix_kernels(tmp_path):
    options = "-n", 1, "--threads", 1, "--rounds", 1, "--warmup", 0, "--json", tmp_path / "result.json"
    run("tune", *options, "--memory-allocator", "default", "--omp-runtime", "default", "--", "true")
    assert "+matmul-" in (tmp_path / "result.json").read_text()
