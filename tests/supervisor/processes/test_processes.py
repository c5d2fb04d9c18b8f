"""Signals, exits and leftovers, on real processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.running import WORKER, alive, assert_refused, require, run, until
from tests.support.worker import ECHOED, LEAVE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("either_start")]
RANK = "CPULAUNCH_WORKER_RANK"
AS_PID_1 = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"


@pytest.fixture
def namespace():
    require("unshare")
    if subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return AS_PID_1


@pytest.fixture(params=["ordinary", "pid 1"])
def start(request, launch):
    """Start a launch, and note the launcher as this namespace sees it."""

    def started(*arguments, workers):
        before = request.getfixturevalue("namespace") if request.param == "pid 1" else ()
        running = launch(*arguments, before=before)
        running.ready(workers)
        running.launcher = psutil.Process(running.pid).children()[0] if before else psutil.Process(running.pid)
        running.workers = [child for child in running.launcher.children() if RANK in child.environ()]
        return running

    return started


def heard(running):
    return sorted((event["rank"], event["name"]) for event in running.events("signal", 0))


@pytest.mark.parametrize("number", ECHOED, ids=lambda number: number.name)
def test_each_worker_gets_each_signal_exactly_once(start, number):
    running = start("-n", 2, "--grace", 60, *WORKER, "stubborn", workers=2)
    running.launcher.send_signal(number)
    running.events("signal", 2)
    for worker in running.workers:
        worker.send_signal(LEAVE)
    assert running.finish() == 0
    assert heard(running) == [(0, number.name), (1, number.name)]


def test_usr1_does_not_end_the_launch_or_reach_helpers(launch):
    running = launch("--supervise", "--grace", 0, *WORKER, "child", "serve")
    running.ready(1)
    for count, number in enumerate((signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1), 1):
        running.signal(number)
        running.events("signal", count)
    assert alive(running.events("helper", 1)[0]["pid"])


def test_a_failure_stops_the_others_and_gives_its_status(start):
    running = start("-n", 3, *WORKER, "serve", "exit=3@1", workers=3)
    (failing,) = (worker for worker in running.workers if worker.environ()[RANK] == "1")
    failing.send_signal(LEAVE)
    assert running.finish() == 3
    assert heard(running) == [(0, "SIGTERM"), (2, "SIGTERM")]


def test_a_clean_exit_stops_nobody(launch):
    running = launch("-n", 2, *WORKER, "serve")
    first, second = running.ready(2)
    os.kill(first["pid"], LEAVE)
    until(lambda: not psutil.pid_exists(first["pid"]))
    running.signal(signal.SIGUSR1)
    running.events("signal", 1)
    os.kill(second["pid"], LEAVE)
    assert (running.finish(), heard(running)) == (0, [(1, "SIGUSR1")])


@pytest.mark.parametrize(("code", "status"), [("exit 1", 1), ("exit 255", 255), ("kill -SEGV $$", 139)])
def test_statuses(code, status):
    assert run("-n", 2, "sh", "-c", f"ulimit -c 0; {code}").returncode == status


def test_a_worker_that_ignores_term_is_killed_after_the_grace(start):
    running = start("-n", 2, "--grace", 0.2, *WORKER, "stubborn", workers=2)
    running.launcher.terminate()
    assert running.finish() == 137


def test_a_wrapper_script_hides_no_signal_and_cuts_no_shutdown_short(launch):
    running = launch("-n", 2, "--grace", 60, "sh", "-c", '"$@"; true', "sh", *WORKER, "stubborn")
    workers = running.ready(2)
    running.signal(signal.SIGTERM)
    running.events("signal", 2)
    for worker in workers:
        os.kill(worker["pid"], LEAVE)
    running.finish()
    assert heard(running) == [(0, "SIGTERM"), (1, "SIGTERM")]


def test_nothing_survives_a_kill_of_the_launcher(launch, either_start):
    running = launch("-n", 2, *WORKER, "child", "stubborn")
    running.ready(2)
    family = psutil.Process(running.pid).children(recursive=True)
    running.signal(signal.SIGKILL)
    until(lambda: not any(alive(member.pid) for member in family))
    assert len(family) == 5 + either_start  # two workers, their children, the guard, and the template


def test_the_guard_works_without_a_shell(launch):
    code = "from cpulaunch.supervisor.processes import guard; guard._SHELL = '/none'; "
    code += "from cpulaunch.__main__ import main; main()"
    running = launch("-c", code, "--supervise", *WORKER, "child", "stubborn", program=sys.executable)
    (helper,) = running.events("helper", 1)
    running.signal(signal.SIGKILL)
    until(lambda: not alive(helper["pid"]))


@pytest.mark.parametrize("options", [[], ["--prefix"]], ids=["inherited", "holding a pipe"])
def test_no_descendant_survives_an_orderly_exit(launch, options):
    running = launch("-n", 2, "--grace", 0.3, *options, *WORKER, "child", "daemon")
    assert running.finish() == 0
    assert not any(alive(helper["pid"]) for helper in running.events("helper", 4))


def test_what_the_shell_started_before_the_exec_is_left_alone(launch):
    running = launch("-n", 2, "true", before=("sh", "-c", 'sleep 60 >/dev/null 2>&1 & echo "pid $!"; exec "$@"', "sh"))
    assert running.finish() == 0
    bystander = int(running.expect(r"pid (\d+)")[0])
    assert alive(bystander)
    os.kill(bystander, signal.SIGKILL)


def test_under_nohup_a_hangup_stops_nothing(launch):
    running = launch("--supervise", "--grace", 0, *WORKER, "serve", before=["nohup"])
    (worker,) = running.ready(1)
    for count in 1, 2:
        running.signal(signal.SIGHUP)
        running.events("signal", count)
    os.kill(worker["pid"], LEAVE)
    assert running.finish() == 0


def test_pid_1_supervises_one_worker_and_reaps_orphans(launch, namespace, either_start):
    running = launch("--grace", 0.2, *WORKER, "daemon", "serve", before=namespace)
    assert running.ready(1)[0]["pid"] != 1
    launcher = psutil.Process(running.pid).children()[0]
    until(lambda: len(launcher.children()) == 2 + either_start)
    orphan = max(launcher.children(), key=lambda child: child.pid)
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid))
    launcher.terminate()
    assert running.finish() == 0


def test_a_term_during_start_up_is_not_lost_on_pid_1(launch, namespace, tmp_path):
    # The launcher waits in its probe for this numactl, which lets it go once the TERM has been sent.
    os.mkfifo(tmp_path / "gate")
    (tmp_path / "numactl").write_text(f"#!/bin/sh\nread line <{tmp_path}/gate; exit 1")
    (tmp_path / "numactl").chmod(0o755)
    running = launch(*WORKER, "serve", before=namespace, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with open(tmp_path / "gate", "w"):
        psutil.Process(running.pid).children()[0].terminate()
    assert running.finish() == 143
    assert "ready" not in running.text


def test_stdin_goes_to_the_first_worker_only():
    assert run("--supervise", "cat", input="hello").stdout == "hello"
    lines = run("-n", 2, "--prefix", "wc", "-l", input="line\n" * 5).stdout.splitlines()
    assert sorted(lines) == ["[0] 5", "[1] 0"]


def test_closed_standard_streams_do_no_harm(tmp_path):
    closed = "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"
    assert run("-n", 2, "--log-dir", tmp_path, "echo", "hello", before=closed).returncode == 0
    assert (tmp_path / "worker-1.log").read_text() == "hello\n"


def test_a_spawn_that_fails_halfway_leaves_no_worker(launch):
    code = """
import os
from cpulaunch.__main__ import main
real, calls = os.fork, []
def fork():
    calls.append(1)
    if len(calls) == 4:
        raise BlockingIOError(11, os.strerror(11))
    pid = real()
    pid and os.write(1, b"forked %d\\n" % pid)
    return pid
os.fork = fork
main()"""
    running = launch("-c", code, "-n", 6, "--backend", "none", "sleep", 600, program=sys.executable)
    assert running.finish() == 125
    assert not any(alive(int(pid)) for pid in running.expect(r"forked (\d+)", 3))


def test_too_few_descriptors_is_a_refusal_but_a_soft_limit_is_raised_for_the_launcher_alone():
    def limited(flag):
        return "sh", "-c", f'ulimit {flag} 100; exec "$@"', "sh"

    assert_refused(run("-n", 60, "--prefix", "true", before=limited("-n")), "ulimit -n", "at most 18")
    result = run("-n", 60, "--prefix", "sh", "-c", "ulimit -n", before=limited("-Sn"))
    assert [line.split()[1] for line in result.stdout.splitlines()] == ["100"] * 60
