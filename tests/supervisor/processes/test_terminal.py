"""Keys typed into a real shell on a pseudo-terminal."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.running import CPULAUNCH, WORKER, Transcript, alive, require, run, until
from tests.support.worker import LEAVE

CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal(Transcript):
    def __init__(self):
        master, slave = os.openpty()
        super().__init__(master)
        shell = "setsid", "--ctty", require("bash"), "--norc", "--noediting", "-i"
        env = os.environ | {"PS1": "status=$?> ", "HISTFILE": ""}
        self.shell = subprocess.Popen(shell, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self.status(1)

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def launch(self, *arguments):
        self.type(shlex.join([CPULAUNCH, *map(str, arguments)]) + "\n")

    def status(self, prompts):
        return int(self.expect(r"status=(\d+)> ", prompts)[prompts - 1])


@pytest.fixture
def terminal(either_start):
    opened = Terminal()
    yield opened
    for member in [*psutil.Process(opened.shell.pid).children(), opened.shell]:
        member.kill()
    opened.shell.wait()
    os.close(opened.descriptor)


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_arrives_once(terminal, count):
    terminal.launch("-n", count, "--supervise", *WORKER, "stubborn")
    workers = terminal.events("ready", count)
    terminal.type(CTRL_C)
    terminal.events("signal", count)
    # USR1 goes through the launcher after the INT, so any second INT would have come before it.
    os.kill(psutil.Process(workers[0]["pid"]).ppid(), signal.SIGUSR1)
    terminal.expect("SIGUSR1", count)
    for worker in workers:
        os.kill(worker["pid"], LEAVE)
    assert terminal.status(2) == 0
    assert len(terminal.expect("SIGINT")) == count


@pytest.mark.parametrize("count", [1, 2])
def test_a_second_ctrl_c_kills(terminal, count):
    terminal.launch("-n", count, "--supervise", "--grace", 600, *WORKER, "stubborn")
    launcher = psutil.Process(terminal.events("ready", count)[0]["pid"]).parent()
    terminal.type(CTRL_C)
    terminal.events("signal", count)  # The key discards output that is still unread.
    launcher.send_signal(signal.SIGUSR1)
    terminal.events("signal", 2 * count)
    terminal.type(CTRL_C)
    assert terminal.status(2) == 137


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_z_stops_all_and_fg_resumes_them(terminal, count):
    terminal.launch("-n", count, "--supervise", *WORKER, "serve")
    workers = [psutil.Process(worker["pid"]) for worker in terminal.events("ready", count)]
    terminal.type(CTRL_Z)
    assert terminal.status(2) == 148
    until(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers))
    terminal.type("fg\n")
    until(lambda: all(worker.status() != psutil.STATUS_STOPPED for worker in workers))
    terminal.type(CTRL_C)
    assert terminal.status(3) == 0


@pytest.mark.parametrize("options", [[], ["--supervise"], ["--prefix"]])
def test_pdb_works_with_one_worker(terminal, options):
    terminal.launch(*options, "--", sys.executable, "-c", "open('/dev/tty'); answer = 42; breakpoint(); pass")
    terminal.expect(r"\(Pdb\)")
    terminal.type("p answer * 101\n")
    terminal.expect("4242")
    terminal.type("c\n")
    assert terminal.status(2) == 0


def test_a_replaced_worker_behind_a_wrapper_has_its_grace_on_a_terminal_too(terminal):
    terminal.launch("--ready-after", 0.5, "--grace", 600, "sh", "-c", '"$@"; exit', "sh", *WORKER, "stubborn")
    (worker,) = terminal.events("ready", 1)
    launcher = psutil.Process(worker["pid"]).parent().ppid()
    with subprocess.Popen([CPULAUNCH, "reload", "--pid", str(launcher)], stdout=subprocess.DEVNULL) as reloading:
        terminal.events("signal", 1)
        assert (run("status", "--pid", launcher).returncode, alive(worker["pid"])) == (1, True)
        os.kill(worker["pid"], LEAVE)
    assert reloading.returncode == 0


def test_bench_draws_a_progress_bar(terminal):
    terminal.launch("bench", "--arms", "pinned", "--rounds", 2, "--warmup", 0, "--", "true")
    assert terminal.status(2) == 0
    assert terminal.expect(r"pinned: .*\[#+-+\] +50%")
