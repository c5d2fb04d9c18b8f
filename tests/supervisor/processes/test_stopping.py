"""Which process hears of a stop, how often, and what other signals do."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.running import WORKER, alive, require, script, until
from tests.support.worker import LEAVE

pytestmark = pytest.mark.slow
# Its model is a subprocess that dies of TERM. The worker says whether that was still there when it had drained.
DRAINING = """
import os, signal, subprocess, sys
model = subprocess.Popen(["sh", "-c", "echo model $$; exec cat"], stdin=subprocess.PIPE)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
print("worker", os.getpid(), flush=True)
signal.sigwait({signal.SIGTERM})
print("draining", flush=True)
signal.sigwait({signal.SIGUSR1})
"""
WRAPPERS = {
    "none": (),
    "a shell that dies": ("sh", "-c", '"$@"; exit', "sh"),
    "a shell that waits": ("bash", "-c", 'trap "echo trapped" TERM INT; "$@"; exit', "bash"),
    "two shells": ("bash", "-c", 'trap : TERM INT; sh -c \'trap : TERM INT; "$@"; exit\' sh "$@"; exit', "bash"),
    "a shell that forwards": ("bash", "-c", '"$@" & trap "kill $!" TERM; wait; wait', "bash"),
    "dash, forwarding": ("sh", "-c", '"$@" & trap "kill $!" TERM; wait; wait', "sh"),
    "a background job": ("sh", "-c", '"$@" & wait', "sh"),
    "Python, which dies": (sys.executable, "-Sc", "import subprocess, sys; subprocess.run(sys.argv[1:])"),
}
# Nothing tells these from a wrapper that has passed the signal on.
SILENT_WRAPPERS = {
    "bash, whose command has no stdin": ("bash", "-c", 'trap : TERM; "$@" </dev/null; exit', "bash"),
    "a trap that does not forward": ("sh", "-c", 'trap : TERM; "$@" & wait; wait', "sh"),
    "the same, with a word in a comment": ("bash", "-c", 'trap : TERM; "$@" & wait; wait # a skill', "bash"),
    "one that ignores it": ("env", "--ignore-signal=TERM", "flock", "--shared", "/", "env", "--default-signal=TERM"),
}


def heard(running):
    return [event["name"] for event in running.events("signal", 0)]


def settle(running, workers):
    """A second signal for the same stop would come before these leave."""
    assert running.status().returncode == 1
    for worker in workers:
        os.kill(worker["pid"], LEAVE)
    running.finish()


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_the_server_gets_term_once_at_once_and_has_the_whole_grace(launch, wrapper):
    running = launch("-n", 2, "--grace", 600, *wrapper, *WORKER, "stubborn")
    workers = running.ready(2)
    running.signal(signal.SIGTERM)
    running.events("signal", 2)
    settle(running, workers)
    assert heard(running) == ["SIGTERM"] * 2


@pytest.mark.parametrize("wrapper", SILENT_WRAPPERS.values(), ids=SILENT_WRAPPERS)
def test_a_descendant_that_has_had_no_signal_gets_term_at_half_the_grace(launch, wrapper):
    running = launch("-n", 2, "--grace", 3, *wrapper, *WORKER, "serve")
    running.ready(2)
    running.signal(signal.SIGTERM)
    assert (running.finish(), heard(running)) == (0, ["SIGTERM"] * 2)


@pytest.mark.slow
def test_in_a_reload_it_has_longer_until_the_launch_itself_stops(launch):
    wrapper = next(iter(SILENT_WRAPPERS.values()))
    running = launch("--grace", 2, "--ready-after", 0.5, "--replace", "stop-first", *wrapper, *WORKER, "serve")
    running.ready(1)
    running.status("--wait", 30).check_returncode()
    launch("reload", "--pid", running.pid)
    running.expect("waiting for the old worker")
    assert heard(running) == []
    running.signal(signal.SIGTERM)
    assert (running.finish(), heard(running)) == (0, ["SIGTERM"])


def test_a_background_job_is_known_although_the_launcher_is_one_itself(launch):
    wrapper = "bash", "-c", 'trap "echo trapped" TERM; "$@" & wait; wait', "bash"
    as_a_job = "sh", "-c", 'trap "" INT QUIT; exec "$@" </dev/null', "sh"
    running = launch("--supervise", "--grace", 600, *wrapper, *WORKER, "stubborn", before=as_a_job)
    workers = running.ready(1)
    running.signal(signal.SIGTERM)
    running.expect("trapped")
    settle(running, workers)
    assert heard(running) == []


def test_a_descendant_gets_term_when_its_parent_ends_although_the_worker_lives_on(launch):
    inner = "sh", "-c", '"$@" & wait', "sh", *WORKER, "serve"
    running = launch("--supervise", "--grace", 600, "sh", "-c", 'trap : TERM; "$@"; exec sleep 600', "sh", *inner)
    running.ready(1)
    running.signal(signal.SIGTERM)
    assert [event["name"] for event in running.events("signal", 1)] == ["SIGTERM"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_forwarding_script_is_trusted_even_if_its_job_restores_every_signal(launch, tmp_path, shell):
    entrypoint = script(tmp_path / "entrypoint", f'#!/bin/{shell}\n"$@" & trap "kill $!" TERM; wait; wait')
    running = launch("-n", 2, "--grace", 600, entrypoint, "env", "--default-signal", *WORKER, "stubborn")
    workers = running.ready(2)
    running.signal(signal.SIGTERM)
    running.events("signal", 2)
    settle(running, workers)
    assert heard(running) == ["SIGTERM"] * 2


@pytest.mark.parametrize("wrapper", ["none", "a shell that dies", "a shell that waits", "Python, which dies"])
def test_a_models_subprocess_outlives_the_drain_and_not_the_launch(launch, wrapper):
    running = launch("--supervise", "--grace", 600, *WRAPPERS[wrapper], sys.executable, "-Sc", DRAINING)
    model, worker = (int(running.expect(rf"{who} (\d+)$")[0]) for who in ("model", "worker"))
    running.signal(signal.SIGTERM)
    running.expect("draining")
    assert running.status().returncode == 1
    assert alive(model)
    os.kill(worker, signal.SIGUSR1)
    running.finish()
    assert not alive(model)


def test_signal_group_reaches_the_subprocess_at_once(launch):
    running = launch("--supervise", "--signal-group", "--grace", 600, sys.executable, "-Sc", DRAINING)
    model, worker = (int(running.expect(rf"{who} (\d+)$")[0]) for who in ("model", "worker"))
    running.signal(signal.SIGTERM)
    until(lambda: not alive(model))
    assert alive(worker)


def test_a_command_that_a_trap_runs_is_left_to_finish(launch):
    code = "trap 'sleep 0.3 && echo cleaned up; exit' TERM; sh -c 'echo up; exec sleep 600'"
    running = launch("--supervise", "bash", "-c", code)
    running.expect("^up")
    running.signal(signal.SIGTERM)
    running.finish()
    assert "cleaned up" in running.text


def test_hup_is_relayed_and_stops_no_worker_that_survives_it(launch):
    running = launch("-n", 2, "--grace", 0, "--ready-after", 0, *WORKER, "serve")
    workers = running.ready(2)
    for count in 2, 4:
        running.signal(signal.SIGHUP)
        running.events("signal", count)
    assert running.status("--wait", 10).returncode == 0
    assert all(alive(worker["pid"]) for worker in workers)


@pytest.mark.parametrize("options", [[], ["--restart", "always"]])
def test_workers_that_die_of_hup_end_the_launch(launch, options):
    running = launch("-n", 2, *options, "sh", "-c", "echo up; exec sleep 600")
    running.expect("^up", 2)
    running.signal(signal.SIGHUP)
    assert running.finish() == 129


def test_every_other_signal_is_relayed(launch):
    kept = {
        signal.SIGKILL,
        signal.SIGSTOP,
        signal.SIGTSTP,
        signal.SIGCHLD,
        signal.SIGTERM,
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGIO,
    }
    numbers = sorted(signal.valid_signals() - kept)
    code = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("up", flush=True)
while True:
    print("got", int(signal.sigwait(signal.valid_signals())), flush=True)"""
    running = launch("--supervise", sys.executable, "-Sc", code)
    running.expect("^up")
    for count, number in enumerate(numbers, 1):
        running.signal(number)
        running.expect(r"got \d+\n", count)
    assert [int(number) for number in running.expect(r"got (\d+)")] == numbers


@pytest.mark.parametrize("module", ["signal", "cpulaunch.linux.signals", "click"])
def test_an_interrupt_during_start_up_gives_no_traceback_and_starts_nothing(module):
    code = f"""
import os, sys
sys.modules.pop("signal", None)
sys.addaudithook(lambda event, details: event == "import" and details[0] == {module!r} and os.kill(os.getpid(), 2))
from cpulaunch.__main__ import main
main()"""
    result = subprocess.run([sys.executable, "-c", code, "-qn", "2", "echo", "ran"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


def test_a_guard_that_is_killed_is_replaced(launch):
    running = launch("--supervise", *WORKER, "child", "stubborn")
    (helper,) = running.events("helper", 1)

    def guards():
        return [child for child in psutil.Process(running.pid).children() if alive(child.pid) and is_guard(child)]

    def is_guard(process):
        return "guard" in process.cmdline()

    for _ in range(2):
        (first,) = guards()
        first.kill()
        until(lambda first=first: guards() not in ([], [first]))
    running.signal(signal.SIGKILL)
    until(lambda: not alive(helper["pid"]))


@pytest.mark.parametrize("ending", ["by itself", "at a stop", "behind a shell that waits"])
def test_without_proc_a_workers_process_group_is_still_ended(launch, ending):
    no_proc = (
        require("unshare"),
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /proc && exec "$@"',
        "sh",
    )
    wrapper = WRAPPERS["a shell that waits"] if "shell" in ending else ()
    running = launch("--supervise", "--grace", 600, *wrapper, *WORKER, "child", "serve", before=no_proc)
    (helper,), (worker,) = running.events("helper", 1), running.ready(1)
    if ending == "by itself":
        os.kill(worker["pid"], LEAVE)
    else:
        running.signal(signal.SIGTERM)
    running.finish()
    assert not alive(helper["pid"])
