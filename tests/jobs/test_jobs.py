"""What real workers get under each backend."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from cpulaunch.errors import UsageError
from cpulaunch.jobs.libraries import malloc_and_openmp
from cpulaunch.jobs.settings import Environment
from cpulaunch.planning.variables import THREAD_VARIABLES
from tests.support.running import WORKER, assert_refused, parse_reports, reports, require, run, run_json, script

pytestmark = pytest.mark.usefixtures("two_cpus")


@pytest.fixture(params=["numactl", "taskset", "syscall"])
def backend(request):
    if request.param != "syscall":
        require(request.param)
    # Without a memory policy numactl works in a container too. The guest tier checks the policies.
    return "--backend", request.param, "--memory-policy", "none"


def variables(*options, names, **inherited):
    return reports(*options, env=inherited | {"REPORT": names})[0]["env"]


def test_each_worker_gets_its_mask_and_variables(backend, two_cpus):
    names = [*THREAD_VARIABLES, "CPULAUNCH_WORKER_COUNT", "CPULAUNCH_WORKER_CPUS", "RANK", "LOCAL_RANK"]
    workers = reports("-n", 2, *backend, env={"REPORT": " ".join(names)})
    assert [worker["cpus"] for worker in workers] == [[cpu] for cpu in two_cpus]
    for worker, cpu in zip(workers, two_cpus, strict=True):
        assert list(worker["env"].values()) == ["1"] * len(THREAD_VARIABLES) + ["2", str(cpu), None, None]


def test_one_rank_is_execed_in_place(backend, two_cpus):
    (worker,) = reports("-n", 2, "--rank", 1, *backend)
    assert (worker["rank"], worker["cpus"], worker["parent"]) == (1, two_cpus[1:], os.getpid())


def test_the_inherited_affinity_is_never_widened(two_cpus):
    os.sched_setaffinity(0, two_cpus[1:])
    assert [worker["cpus"] for worker in reports("-n", 2)] == [two_cpus[1:]] * 2


LIARS = {
    "refuses": 'case "$*" in --show) exit 0;; esac; echo "usage on stdout"; echo "not permitted" >&2; exit 1',
    "pins nothing": 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"',
}


@pytest.mark.parametrize("body", LIARS.values(), ids=LIARS)
def test_a_numactl_that_does_not_work_gives_way_to_taskset(tmp_path, two_cpus, body):
    require("taskset")
    script(tmp_path / "numactl", f"#!/bin/sh\n{body}")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = run("-n", 2, *WORKER, "report", env=env)
    assert [worker["cpus"] for worker in parse_reports(result.stdout)] == [[cpu] for cpu in two_cpus]
    assert len(result.stdout.splitlines()) == 2
    assert run_json("-n", 2, "--dry-run", "--json", env=env)["backend"] == "taskset"
    assert_refused(run("-n", 2, "--backend", "numactl", "true", env=env), "numactl does not work", status=125)


def test_a_distroless_image_uses_the_system_call(tmp_path, two_cpus):
    assert [worker["cpus"] for worker in reports("-n", 2, env={"PATH": str(tmp_path)})] == [[cpu] for cpu in two_cpus]


def test_where_nothing_can_pin_workers_get_thread_counts_and_a_warning(two_cpus):
    fenced = "-q", "--confine", "fence", "--", "cpulaunch", "-n", 2
    result = run(*fenced, *WORKER, "report")
    assert [(worker["cpus"], worker["threads"]) for worker in parse_reports(result.stdout)] == [(two_cpus, 1)] * 2
    assert "warning: nothing can pin" in result.stderr
    assert_refused(run(*fenced, "--strict", "true"), "nothing can pin")


def test_a_failing_worker_runs_once(backend, tmp_path):
    assert run("--supervise", *backend, "sh", "-c", f"echo ran >>{tmp_path}/log; exit 1").returncode == 1
    assert (tmp_path / "log").read_text() == "ran\n"


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_commands_that_cannot_start(backend, count, tmp_path):
    (tmp_path / "data").write_text("#!/bin/sh")
    script(tmp_path / "foreign", "#!/no/such/shell")
    script(tmp_path / "windows", "#!/bin/sh\r\necho hello\r\n")
    script(tmp_path / "bare", "echo through a shell")
    with open(shutil.which("true"), "rb") as original:
        script(tmp_path / "musl", "").write_bytes(original.read().replace(b"/ld-", b"/no-"))
    assert_refused(run("-n", count, *backend, "no-such-command"), "not found", status=127)
    for name in "data", "foreign", "windows", "bare", "musl", ".":
        assert_refused(run("-n", count, *backend, tmp_path / name), status=126)
    script(tmp_path / "unknown", "echo through a shell\n\0")
    result = run("-n", count, *backend, tmp_path / "unknown")
    assert (result.returncode, result.stdout) == (126, "")


def test_arguments_arrive_verbatim(backend):
    arguments = [b"", b"a b", b"$$", b"$(x)", b"--", b"--help", b"-n", b'{"a": 1}', b"{rank}", b"\xff\xfe", b"a_b\n"]
    result = run("--supervise", *backend, "printf", "%s\\0", *arguments, text=False)
    assert result.stdout.split(b"\0")[:-1] == arguments


def test_expand_replaces_five_placeholders_and_no_other(two_cpus):
    template = '{rank}/{ninstances} {threads} {cpus} {port} {"a": {other}}'
    result = run("-n", 2, "--base-port", 9000, "--env", "A=r{rank}", "sh", "-c", 'echo "$0 $A $PORT"', template)
    expected = [f'{n}/2 1 {cpu} {9000 + n} {{"a": {{other}}}} r{n} {9000 + n}' for n, cpu in enumerate(two_cpus)]
    assert sorted(result.stdout.splitlines()) == expected


@pytest.mark.parametrize(
    "ports", [("--base-port", 9000), pytest.param(("--listen", "127.0.0.1:0"), marks=pytest.mark.peers)], ids=str
)
def test_a_shells_variable_is_no_placeholder(ports):
    code = 'port={port} rank=r; echo "${port} ${rank} $A" {port}'
    port, *rest = run(*ports, "--env", "A=${cpus}", "sh", "-c", code).stdout.split()
    assert rest == ["r", "${cpus}", port]


def test_a_shells_port_variable_needs_no_port():
    assert run("--expand", "sh", "-c", "port=1; echo ${port}").stdout == "1\n"


def test_scripts_and_modules_run_under_the_python_on_path(tmp_path):
    script(tmp_path / "python", '#!/bin/sh\necho "on PATH: $*"')
    script(tmp_path / "job.py", "#!/bin/sh\nprintf direct")
    here = {"env": {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, "cwd": tmp_path}
    assert run("job.py", "-x", **here).stdout == "on PATH: -u job.py -x\n"
    assert run("-m", "http.server", "80", **here).stdout == "on PATH: -u -m http.server 80\n"
    assert run("--no-python", "./job.py", **here).stdout == "direct"
    assert_refused(run("missing.py"), "missing.py", status=127)
    (tmp_path / "who.py").write_text("import sys; print(sys.executable)")
    own = subprocess.check_output([sys.executable, "-m", "cpulaunch", "-q", tmp_path / "who.py"], env=here["env"])
    assert own.decode().strip() == sys.executable


PRESET = {"OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "", "GOMP_CPU_AFFINITY": "0-63", "OMP_THREAD_LIMIT": "1"}


def test_the_plan_wins_over_inherited_variables_with_a_note():
    assert list(variables(names=" ".join(PRESET), **PRESET).values()) == ["2", "2", None, None]
    notes = run("true", env=PRESET).stderr
    assert "OMP_NUM_THREADS=64" in notes
    assert "GOMP_CPU_AFFINITY" in notes
    assert run("-q", "true", env=PRESET).stderr == ""


def test_the_user_can_win_over_the_plan():
    assert list(variables("--keep-env", names=" ".join(PRESET), **PRESET).values()) == ["64", "64", "0-63", "1"]
    options = (
        "--threads",
        5,
        "--env",
        "MKL_NUM_THREADS=3",
        "--env",
        "GOMP_CPU_AFFINITY=1",
        "--env",
        "OMP_THREAD_LIMIT=a=b",
    )
    assert list(variables(*options, names=" ".join(PRESET), **PRESET).values()) == ["5", "3", "1", "a=b"]


@pytest.mark.parametrize("options", [[], ["--supervise"]])
def test_the_worker_inherits_the_callers_state_and_none_of_pythons(options):
    def caller():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})

    def claim(command):
        """A worker in place has one descriptor more, by which it holds its cores."""
        number = min(900, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        return f"{number}\n" if command[0] == "ls" and not options else ""

    bare = "env", "-i", f"PATH={os.environ['PATH']}"
    for command in (
        ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"],
        ["ls", "/proc/self/fd"],
        ["printenv", "LC_CTYPE"],
    ):
        direct = subprocess.run([*bare, *command], capture_output=True, text=True, preexec_fn=caller)
        launched = run(*options, "--", *command, before=bare, preexec_fn=caller)
        assert (launched.stdout, launched.returncode) == (direct.stdout + claim(command), direct.returncode)


def test_the_users_tunables_and_python_path_stay():
    theirs = "glibc.malloc.trim_threshold=7:glibc.malloc.arena_max=2"
    got = variables(names="GLIBC_TUNABLES PYTHONPATH", GLIBC_TUNABLES=theirs, PYTHONPATH="/theirs")
    assert got["GLIBC_TUNABLES"].removeprefix("glibc.malloc.hugetlb=1:") == theirs
    assert got["PYTHONPATH"].endswith(":/theirs")
    untouched = variables("--memory-allocator", "default", "--no-python-hook", names="GLIBC_TUNABLES PYTHONPATH")
    assert untouched == {name: os.environ.get(name) for name in untouched}


@pytest.mark.parametrize(
    ("option", "file"),
    [
        ("--memory-allocator=tcmalloc", "lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4"),
        ("--memory-allocator=jemalloc", "lib64/libjemalloc.so.2.0"),
        ("--omp-runtime=intel", "lib/libiomp5.so"),
    ],
)
def test_a_named_library_is_found_in_a_conda_prefix_and_loaded_beside_the_users(tmp_path, option, file):
    library, theirs = tmp_path / file, tmp_path / "theirs.so"
    library.parent.mkdir(parents=True)
    for path in library, theirs:
        subprocess.run([require("cc"), "-shared", "-xc", os.devnull, "-o", path], check=True)
    env = {"CONDA_PREFIX": str(tmp_path), "LD_PRELOAD": str(theirs), "VIRTUAL_ENV": "", "LD_LIBRARY_PATH": ""}
    loaded = run(option, "/bin/cat", "/proc/self/maps", env=env).stdout
    assert str(library) in loaded
    assert str(theirs) in loaded


def test_a_named_library_that_is_missing_is_an_error(monkeypatch):
    monkeypatch.setattr(malloc_and_openmp.libraries, "_folders", lambda *_: [])
    with pytest.raises(UsageError, match="apt install libjemalloc2"):
        malloc_and_openmp.variables(Environment(memory_allocator="jemalloc"), {}, None)


def test_the_fallback_for_a_foreign_program_is_part_of_the_plan(tmp_path):
    require("taskset")
    with open(shutil.which("true"), "rb") as original:
        native = original.read()
    foreign = script(tmp_path / "foreign", "")
    foreign.write_bytes(native[:18] + b"\x02\x00" + native[20:])  # for SPARC
    plan = run_json("--dry-run", "--json", foreign)
    assert (plan["backend"], plan["workers"][0]["argv"]) == ("syscall", [str(foreign)])
    assert "foreign-program" in [note["code"] for note in plan["notes"]]
    assert_refused(run("--strict", foreign), "--strict", "not built for this machine")
