"""--prefix and --log-dir."""

import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from tests.support.running import CPULAUNCH, PATIENCE, WORKER, run, until


def python(code):
    return sys.executable, "-Sc", f"import os, signal, sys\nrank = os.environ['CPULAUNCH_WORKER_RANK'].encode()\n{code}"


@pytest.fixture
def unread():
    """Start a launch whose output the test reads only when it chooses to."""
    started = []

    def start(*arguments):
        started.append(subprocess.Popen([CPULAUNCH, "-q", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_lines_stay_whole_and_bytes_unchanged(launch):
    code = r"""
for line in range(200):
    for piece in b'\xff\0' + rank * 3000, rank * 3000, b'\r\n':
        os.write(1 + line % 2, piece)"""
    merged = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": False}
    output = run("-q", "-n", 3, "--prefix", *python(code), **merged).stdout
    assert Counter(output.split(b"\n")[:-1]) == {b"[%d] \xff\0%s\r" % (n, b"%d" % n * 6000): 200 for n in range(3)}


def test_streams_stay_apart_and_an_unfinished_line_is_kept():
    result = run("-q", "-n", 2, "--prefix", "sh", "-c", "printf out; echo err >&2")
    assert sorted(result.stdout.split("\n")) == ["[0] out", "[1] out"]
    assert sorted(result.stderr.splitlines()) == ["[0] err", "[1] err"]


def test_log_dir_appends_a_file_a_worker_and_still_shows_the_output(tmp_path):
    for _ in range(2):
        result = run("-n", 2, "--log-dir", tmp_path / "new", "sh", "-c", "echo worker $CPULAUNCH_WORKER_RANK")
    assert sorted(result.stdout.splitlines()) == ["worker 0", "worker 1"]
    assert [(tmp_path / f"new/worker-{n}.log").read_text() for n in (0, 1)] == ["worker 0\n" * 2, "worker 1\n" * 2]


def test_nothing_is_lost_at_term(launch):
    code = r"""
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
print('up', flush=True)
signal.sigwait({signal.SIGTERM})
print('last\n' * 50000, end='')"""
    running = launch("-n", 2, "--prefix", *python(code))
    running.expect("up", 2)
    running.signal(signal.SIGTERM)
    assert running.finish() == 0
    assert running.text.count("] last\n") == 100000


def test_an_endless_line_takes_bounded_memory(unread):
    process = unread("--prefix", "cat", "/dev/zero")
    process.stdout.read(1 << 20)
    before = psutil.Process(process.pid).memory_info().rss
    for _ in range(100):
        assert process.stdout.read(1 << 20) == bytes(1 << 20)
    assert psutil.Process(process.pid).memory_info().rss - before < 16 << 20


def test_a_stalled_reader_takes_bounded_memory_and_blocks_no_shutdown(unread):
    process = unread("-n", "2", "--prefix", "yes")
    process.stdout.readline()
    launcher = psutil.Process(process.pid)
    until(lambda: {member.status() for member in [launcher, *launcher.children()]} == {psutil.STATUS_SLEEPING})
    assert launcher.memory_info().rss < 64 << 20
    process.terminate()
    assert process.wait(PATIENCE) == 143


@pytest.mark.parametrize("options", [[], ["--prefix"]])
def test_a_reader_that_leaves_ends_the_launch_quietly(options):
    result = run("-q", "-n", 2, *options, "yes", before=("bash", "-c", 'set -o pipefail; "$@" | head -1', "bash"))
    assert (result.returncode, result.stdout[-2:], result.stderr) == (141, "y\n", "")


def test_a_full_log_disk_gives_one_warning_and_stops_nothing(launch, tmp_path):
    for rank in 0, 1:
        (tmp_path / f"worker-{rank}.log").symlink_to("/dev/full")
    running = launch("-n", 2, "--log-dir", tmp_path, *WORKER, "serve")
    running.ready(2)
    running.signal(signal.SIGUSR1)
    running.events("signal", 2)
    running.signal(signal.SIGTERM)
    assert running.finish() == 0
    assert running.text.count("No space left") == 1
