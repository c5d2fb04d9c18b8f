"""With no flag, output to a file or a pipe arrives in whole lines, and is otherwise as with no launcher."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from math import inf

import psutil
import pytest

from cpulaunch.supervisor.output.lines import PROGRESS_DELAY, Lines
from tests.support.running import CPULAUNCH, PATIENCE, run, until

MERGED = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
# Each worker writes the start of a line, and the rest only once both have.
HALVES = """
os.write(1, rank * SIZE)
open(rank, 'w').close()
while not (os.path.exists('0') and os.path.exists('1')):
    time.sleep(0.01)
time.sleep(PAUSE)
os.write(1, b'\\n')"""


def python(code):
    start = "import os, signal, sys, time\nrank = os.environ['CPULAUNCH_WORKER_RANK'].encode()\n"
    return sys.executable, "-Sc", start + code


def halves(size, pause=0):
    return HALVES.replace("SIZE", str(size)).replace("PAUSE", str(pause))


@pytest.mark.parametrize(
    ("reads", "passed", "due"),
    [
        ([b"a\nb\n"], b"a\nb\n", inf),
        ([b"a\nloading", b"."], b"a\n", PROGRESS_DELAY),
        ([b"a", b"\nb"], b"a\n", 1 + PROGRESS_DELAY),
        ([b"a" * 4094 + b"\nb"], b"a" * 4094 + b"\n", inf),
        ([b"a" * 4096, b"\nb"], b"a" * 4096 + b"\n", inf),
        ([b"a" * 4095 + b"\r"], b"", inf),
        ([b"a" * 4096, b"\n", b"."], b"a" * 4096 + b"\n", 2 + PROGRESS_DELAY),
        ([b"\r50%" * 2000], b"", PROGRESS_DELAY),
        ([b"\0\nb"], b"", PROGRESS_DELAY),
        ([b"\0", b"a\nb", b"\n"], b"\0a\nb\n", inf),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_what_is_passed_on_and_when_the_rest_is_due(reads, passed, due):
    lines = Lines(is_text=False)
    assert b"".join(lines.take(lines.add(data, now)) for now, data in enumerate(reads)) == passed
    assert lines.due == due


@pytest.mark.parametrize(
    ("options", "size", "pause"),
    [
        ([], 8000, 0),
        (["--plain"], 8000, 0),
        ([], 5 << 20, 0),
        pytest.param([], 8000, 1.5 * PROGRESS_DELAY, marks=pytest.mark.slow),
    ],
)
def test_lines_arrive_whole_in_a_pipe(tmp_path, options, size, pause):
    result = run("-n", 2, *options, *python(halves(size, pause)), cwd=tmp_path)
    assert sorted((len(line), line.strip(line[:1])) for line in result.stdout.splitlines()) == [(size, "")] * 2


def test_the_buffered_lines_of_python_arrive_whole_in_a_file(tmp_path):
    with (tmp_path / "out").open("w") as file:
        code = halves(8000) + "\nfor _ in range(1000): print(rank.decode() * 8000)"
        assert run("-q", "-n", 2, *python(code), capture_output=False, stdout=file, cwd=tmp_path).returncode == 0
    assert Counter((tmp_path / "out").read_text().splitlines()) == {"0" * 8000: 1001, "1" * 8000: 1001}


def test_binary_records_stay_whole():
    code = r"for _ in range(2000): os.write(1, b'\0\xff\n' + rank * 509)"
    output = run("-n", 2, *python(code), text=False).stdout
    records = Counter(output[start : start + 512] for start in range(0, len(output), 512))
    assert records == {b"\0\xff\n" + rank * 509: 2000 for rank in (b"0", b"1")}


def test_a_workers_streams_keep_their_order_and_its_last_line_is_kept():
    code = r"""
if rank == b'0':
    for number in range(500):
        os.write(1 + number % 2, b'%d\n' % number)
    os.write(1, b'last')"""
    assert run("-q", "-n", 2, *python(code), **MERGED).stdout == "".join(f"{n}\n" for n in range(500)) + "last"


@pytest.mark.slow
def test_progress_with_no_newline_is_shown(launch):
    launch("-q", "-n", 2, *python("os.write(1, b'loading'); signal.pause()")).expect("loading", 2)


def test_a_lone_workers_bytes_pass_as_they_come(launch):
    launch("-q", "--supervise", *python("os.write(1, b'x' * 8000); signal.pause()")).expect("x{8000}")


def test_what_a_descendant_writes_in_a_stop_is_kept(launch):
    code = r"""
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
if not os.fork():
    os.write(1, b'up\n')
    signal.sigwait({signal.SIGTERM})
    print('last\n' * 50000, end='')
else:
    signal.sigwait({signal.SIGTERM})"""
    running = launch("-q", "-n", 2, *python(code))
    running.expect("up", 2)
    running.signal(signal.SIGTERM)
    assert running.finish() == 0
    assert Counter(running.text.splitlines()) == {"up": 2, "last": 100000}


@pytest.mark.slow
def test_lines_stay_whole_after_a_scale_that_keeps_the_first_worker(launch, two_cpus, tmp_path):
    code = "signal.pthread_sigmask(0, {signal.SIGUSR1}); print('up', flush=True); signal.sigwait({signal.SIGUSR1})"
    options = "-q", "-n", 1, "--ncores-per-instance", 1, "--ready-after", 0.1
    running = launch(*options, *python(code + halves(8000)), cwd=tmp_path)
    running.expect("up")
    assert running.scale(2).returncode == 0
    running.expect("up", 2)
    running.signal(signal.SIGUSR1)
    assert running.finish() == 0
    assert sorted(running.text.splitlines()) == ["0" * 8000, "1" * 8000, "up", "up"]


@pytest.mark.parametrize("options", [[], ["--prefix"]])
def test_a_write_that_fails_is_an_error(tmp_path, options):
    limited = "sh", "-c", 'ulimit -f 8; exec "$@" > out', "sh"
    result = run("-q", "-n", 2, *options, "seq", 5000, before=limited, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("output is lost")) == (125, 1)


def test_a_worker_sees_for_itself_that_the_reader_has_left():
    code = r"""
try:
    while True:
        os.write(1, b'y\n')
except BrokenPipeError:
    os.write(2, b'went on\n')"""
    result = run("-q", "-n", 2, *python(code), before=("bash", "-c", 'set -o pipefail; "$@" | head -1', "bash"))
    assert (result.returncode, result.stdout, result.stderr) == (141, "y\n", "went on\n" * 2)


def test_each_worker_has_its_turn_before_a_slow_reader():
    command = CPULAUNCH, "-q", "-n", "2", "--expand", "yes", "{rank}"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            for rank in b"0101":
                until(lambda rank=rank: rank in process.stdout.read(1 << 16), "the other worker's output")
        finally:
            process.kill()


@pytest.mark.slow
def test_term_ends_the_wait_for_a_stalled_reader_and_the_loss_shows(tmp_path):
    command = CPULAUNCH, "-q", "-n", "2", *python("print('line\\n' * 50000, flush=True); open(rank, 'w')")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=tmp_path) as process:
        try:
            until(lambda: len(os.listdir(tmp_path)) == 2 and len(psutil.Process(process.pid).children()) < 2)
            process.terminate()
            assert (process.wait(PATIENCE), process.stderr.read().count(b"dropped")) == (125, 1)
        finally:
            process.kill()


def test_too_few_open_files_for_pipes_refuse_no_launch():
    result = run("-n", 8, "echo", "line", before=("sh", "-c", 'ulimit -n 70; exec "$@"', "sh"))
    assert (result.returncode, result.stdout, result.stderr.count("ulimit -n")) == (0, "line\n" * 8, 1)


@pytest.mark.parametrize(("options", "target"), [(["--direct-output"], "out"), ([], os.devnull)])
def test_a_device_and_direct_output_get_no_pipe(tmp_path, options, target):
    with (tmp_path / target).open("w") as file:
        check = "test", "/dev/stdout", "-ef", file.name
        assert run("-n", 2, *options, *check, capture_output=False, stdout=file).returncode == 0


@pytest.mark.slow
def test_a_slow_reader_gets_the_last_lines_of_a_worker_that_failed():
    command = [CPULAUNCH, "-q", "--supervise", "--grace", "0", "sh", "-c", "seq 30000; exit 3"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as launch:
        time.sleep(4)
        assert (launch.stdout.read().split()[-1], launch.wait()) == (b"30000", 3)
