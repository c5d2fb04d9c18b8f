"""A forked worker gets what an ordinary one gets."""

import json
import sys

import pytest

from tests.support.running import assert_refused, free_ports, oldest_python, parse_reports, run, script

pytestmark = pytest.mark.slow

SELF_PORTRAIT = """
import tokenizers, os, signal, sys
shown = {name: open(f"/proc/self/{name}").read().split("\\0") for name in ("cmdline", "environ")}
flags = [line for line in open("/proc/self/status") if line.startswith(("Sig", "Umask", "Seccomp", "NoNew", "Cpus"))]
portrait = dict(
    name=__name__, argv=sys.argv, path=sys.path, original=getattr(sys, "orig_argv", None), command=shown["cmdline"],
    variables={name: value for name, value in os.environ.items() if name != "CPULAUNCH_WORKER_HOOK"},
    shows_its_rank=f"CPULAUNCH_WORKER_RANK={os.environ['CPULAUNCH_WORKER_RANK']}" in shown["environ"],
    flags=[line for line in flags if not line.startswith("SigQ")], leads=os.getsid(0) == os.getpid(),
    descriptors=sorted(os.listdir("/proc/self/fd")), buffering=[sys.stdout.line_buffering, sys.stdout.write_through],
    listens=os.environ.pop("LISTEN_PID", str(os.getpid())) == str(os.getpid()),
)
portrait["variables"].pop("LISTEN_PID", None)
with open(f"portrait-{os.environ['CPULAUNCH_WORKER_RANK']}", "w") as file:
    __import__("json").dump(portrait, file, indent=1, sort_keys=True)
"""
COMMANDS = {
    "a script": ["python", "main.py"],
    "a script alone": ["main.py"],
    "a module": ["python", "-uBm", "main"],
    "a package": ["python", "-X", "utf8", "-m", "package"],
    "code": ["python", "-c", "import main"],
    "a #! line": ["./tool"],
}


def portraits(project):
    return [(project.folder / f"portrait-{rank}").read_text() for rank in (0, 1)]


def assert_same_as_ordinary(project, command, *options):
    command = *command, "--shard={rank}", "two words", ""
    options = "--expand", "--env", "SHARD={rank}", "--env", "ORT_DISABLE_TELEMETRY=0", *options
    options += "--huge-pages", "off"  # --preload does without them.
    assert project.preloaded(*options, command=command) == ["tokenizers"]
    assert "warning" not in project.said
    forked = portraits(project)
    assert run("-n", 2, *options, "--", *command, **project.details).returncode == 0
    assert forked == portraits(project)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_worker_cannot_tell_that_it_was_forked(project, command):
    project.program(SELF_PORTRAIT)
    code = (project.folder / "main.py").read_text()
    project.write("package/__init__.py", "")
    project.write("package/__main__.py", code)
    script(project.folder / "tool", f"#!/usr/bin/env python\n{code}")
    assert_same_as_ordinary(project, command)


@pytest.mark.parametrize(
    "options", [["--confine", "fence"], ["--log-dir", "."], ["--listen"], ["--base-port"]], ids=str
)
def test_nor_with_other_options(project, options):
    project.program(SELF_PORTRAIT)
    value = {"--listen": [f"127.0.0.1:{free_ports()}"], "--base-port": [free_ports(2)]}.get(options[0], [])
    assert_same_as_ordinary(project, ["python", "main.py"], *options, *value)


@pytest.mark.peers
def test_the_oldest_python_forks_too(project):
    project.program(SELF_PORTRAIT)
    assert_same_as_ordinary(project, [oldest_python(), "main.py"])


def test_each_worker_has_its_own_cpu_and_random_numbers(project, two_cpus):
    facts = "cpus=list(os.sched_getaffinity(0)), numbers=[random.random(), numpy.random.random()]"
    project.program("import tokenizers, os, random, numpy.random", facts)
    first, second = project.workers()
    assert (first["preloaded"], first["cpus"] + second["cpus"]) == (["tokenizers"], two_cpus)
    assert len({*first["numbers"], *second["numbers"]}) == 4


def test_a_seed_of_the_programs_gives_the_usual_numbers(project):
    project.program("import numpy.random\nnumpy.random.seed(7)", "number=numpy.random.random()")
    (ordinary,) = parse_reports(run("main.py", **project.details).stdout)
    assert [worker["number"] for worker in project.workers()] == [ordinary["number"]] * 2


@pytest.mark.parametrize(("seeding", "distinct"), [("", 4), ("numpy.random.seed(7)", 1)])
def test_a_workers_own_children_differ_too_unless_it_has_set_a_seed(project, seeding, distinct):
    pool = "multiprocessing.get_context('fork').Pool(1, maxtasksperchild=1)"
    code = f"import multiprocessing, numpy.random\n{seeding}\ndef draw(_): return numpy.random.random()"
    project.program(code, f"numbers={pool}.map(draw, range(2), 1)")
    assert len({number for worker in project.workers() for number in worker["numbers"]}) == distinct


def test_what_a_library_prints_at_import_is_not_repeated(project):
    project.install("tokenizers.py", "print('hello', end=' ')")
    project.program("import tokenizers")
    project.details["env"]["PYTHONUNBUFFERED"] = ""
    assert project.run().stdout.count("hello") == 1


def test_an_error_reads_as_without_the_flag(project):
    project.write("main.py", "import tokenizers\nraise KeyError('model')")
    arguments = "-q", "--supervise", "python", "main.py"
    ordinary, forked = (run(*flag, *arguments, **project.details) for flag in ([], ["--preload"]))
    assert (forked.returncode, forked.stderr) == (1, ordinary.stderr)


def test_workers_with_other_thread_counts_get_another_template(project):
    project.program("import tokenizers", "template=tokenizers.PID, threads=tokenizers.THREADS")
    project.install("tokenizers.py", "THREADS = os.environ['OMP_NUM_THREADS']")
    first, second = project.workers("--expand", "--env", "OMP_NUM_THREADS=1{rank}")
    assert (first["preloaded"], second["preloaded"]) == (["tokenizers"], ["tokenizers"])
    assert (first["threads"], second["threads"]) == ("10", "11")


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        (["sh", "-c", "exec python main.py"], [], "'sh' is neither Python"),
        (["python", "-S", "main.py"], [], "does not load the worker hook"),
        (["./python3", "main.py"], [], "in its own process"),
        (["python", "main.py"], ["--env", "OMP_PROC_BIND=close"], "OMP_PROC_BIND"),
    ],
)
def test_what_cannot_be_forked_starts_the_ordinary_way_unless_strict(project, command, options, cause):
    project.program("import tokenizers")
    script(project.folder / "python3", f'#!/bin/sh\n{sys.executable} "$@"\nexit\n')
    assert project.preloaded(*options, command=command) == []
    assert cause in project.said
    assert_refused(project.run("--strict", *options, command=command), cause)


@pytest.mark.parametrize("option", ["--plain", "--no-python-hook"])
def test_options_without_the_hook_conflict(project, option):
    assert_refused(project.run(option), option, "--preload")


def test_bench_compares_it_and_counts_the_template(project):
    project.install("tokenizers.py", "BALLAST = os.urandom(64 << 20)")
    project.write("main.py", "import tokenizers, time\ntime.sleep(1.5)")
    options = "-n", 2, "--arms", "pinned", "--arm", "small=--preload", "--rounds", 1, "--warmup", 0
    result = run("bench", *options, "--json", "results.json", "python", "main.py", **project.details)
    assert result.returncode == 0, result.stderr
    arms = json.loads((project.folder / "results.json").read_text())["arms"]
    ordinary, small = (arm["samples"][0]["peak_pss_bytes"] for arm in arms)
    assert 64 << 20 < small < ordinary - (32 << 20)


def test_tune_tries_it_for_python_alone(project):
    project.write("main.py", "print('5 items/s')")
    options = "-n", 2, "--memory-allocator", "default", "--omp-runtime", "default", "--metric", r"(\d+) items"
    for command, tried in (["python", "main.py"], True), (["echo", "5 items"], False):
        result = run("tune", *options, "--rounds", 1, "--warmup", 0, "--", *command, **project.details)
        assert (result.returncode, "+preload" in result.stdout) == (0, tried), result.stderr
