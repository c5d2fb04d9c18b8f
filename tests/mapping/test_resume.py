"""However a job ends, `--resume` finishes it with no line missing or doubled."""

import contextlib
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.mapping.conftest import READERS, filter_command, in_capitals, numbered
from tests.support.running import alive, assert_refused, until

RESUME = "--resume", *filter_command()


def stopped_at_line_51(job, number=signal.SIGTERM):
    lines = job.write(numbered(100, at10="touch early", at51="wait go"))
    launch = job.start(*filter_command())
    job.until_answered(50)
    members = [child.pid for child in psutil.Process(launch.pid).children()]
    launch.signal(number)
    status = launch.finish()
    until(lambda: not any(map(alive, members)), "the workers' end")
    (job.folder / "go").touch()
    return lines, status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_stops_the_job_and_resume_does_only_the_rest(job, number):
    lines, status = stopped_at_line_51(job, number)
    assert (status, len(job.answers)) == (-number if number == signal.SIGKILL else 128 + number, 50)
    (job.folder / "early").unlink()
    assert (job.run(*RESUME).returncode, job.answers) == (0, in_capitals(lines))
    assert not (job.folder / "early").exists()


def test_what_a_worker_prints_at_a_signal_is_no_answer(job):
    job.write(["a"])
    code = "import signal, time; signal.signal(15, lambda *_: print('bye') or exit()); input(); open('read', 'w')"
    launch = job.start("--", sys.executable, "-c", f"{code}; time.sleep(60)")
    until((job.folder / "read").exists)
    launch.signal(signal.SIGTERM)
    assert (launch.finish(), job.answers) == (143, [])


def test_a_full_disk_stops_the_job_and_resume_mends_the_cut_line(job):
    lines = job.write([f"{number:0100}" for number in range(2000)])
    result = job.run("--", "cat", before=("prlimit", "--fsize=50000"))
    assert (result.returncode, job.output.stat().st_size) == (125, 50000)
    assert "cannot write" in result.stderr
    assert "--resume" in result.stderr
    assert (job.run("--resume", "--", "cat").returncode, job.answers) == (0, lines)


def test_resume_begins_a_new_job_leaves_a_finished_one_and_takes_added_lines(job):
    job.input.write_text("a\nb")
    for _ in range(2):
        assert (job.run(*RESUME).returncode, job.answers) == (0, ["A", "B"])
    job.input.write_text("a\nb\nc\n")
    result = job.run("--input", "-", *RESUME, input=job.input.read_text())
    assert (result.returncode, job.answers) == (0, ["A", "B", "C"])


def test_a_line_that_failed_in_an_earlier_run_still_shows_in_the_status(job):
    job.write(["a", "bad", "c"])
    assert job.run(*RESUME).returncode == 1
    result = job.run(*RESUME)
    assert (result.returncode, job.answers, "1 line failed: 2" in result.stderr) == (1, ["A", "", "C"], True)


def test_all_that_would_make_the_output_wrong_is_refused_and_changes_nothing(job):
    lines = job.write(numbered(50))
    job.run(*filter_command())
    resume_file = job.folder / "out.txt.resume"
    files = {path: path.read_bytes() for path in (job.input, job.output, resume_file)}
    for path, content, options, fragment in [
        (job.input, files[job.input], filter_command(), "add --resume"),
        (job.input, files[job.input].replace(b"line 7\n", b"line 7!\n"), RESUME, "line 7 of"),
        (job.input, files[job.input][:35], RESUME, "has 5 lines, and 50 are done"),
        (job.output, files[job.output] + b"more\n", RESUME, "knows of only 50"),
        (resume_file, b"my notes\n", RESUME, "was not written by cpulaunch"),
        (resume_file, files[resume_file].replace(b": 1,", b": 9,"), RESUME, "upgrade"),
        (resume_file, files[resume_file].replace(b"false}", b"true} "), RESUME, "on the wrong lines"),
    ]:
        path.write_bytes(content)
        assert_refused(job.run(*options), fragment)
        assert {one: one.read_bytes() for one in files} == files | {path: content}
        path.write_bytes(files[path])
    resume_file.unlink()
    assert_refused(job.run(*RESUME), "is missing")
    assert job.answers == in_capitals(lines)


def test_two_jobs_cannot_write_one_file(job):
    job.write(["wait go"])
    job.start(*filter_command())
    until((job.folder / "go.reached").exists)
    assert_refused(job.run("-n", 1, *RESUME), "another job is writing")


def test_a_signal_ends_the_wait_for_an_input_that_never_opens(job):
    os.mkfifo(job.input)
    launch = job.start("--", "cat")
    status = Path(f"/proc/{launch.pid}/status")
    until(lambda: re.search(r"State:\sS.*SigBlk:\s0+\n.*SigCgt:\s\w+4...\n", status.read_text(), re.DOTALL), "the wait")
    launch.signal(signal.SIGTERM)
    assert (launch.finish(), launch.text) == (143, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(3, 60))]
)
def test_kills_at_random_points_leave_the_output_of_a_clean_run(job, seed):
    chance, batch = random.Random(seed), READERS[seed % len(READERS)]
    kinds = {"line": 80, "sleep 0.01": 17, "": 2, "x" * 9000: 1}
    lines = [
        kind and f"{kind}{number:04}" for number, kind in enumerate(chance.choices([*kinds], kinds.values(), k=600))
    ]
    lines[chance.randrange(len(lines))] = "bad"
    job.write(lines)
    for _ in range(4):
        launch = job.start("--resume", *filter_command(batch))
        launch.expect("worker 1|map is done")
        for _ in range(chance.randrange(3)):
            time.sleep(chance.uniform(0, 0.15))
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                children = psutil.Process(launch.pid).children()
                chance.choice([child for child in children if str(batch) in child.cmdline()[-1:]]).kill()
        time.sleep(chance.uniform(0, 0.2))
        launch.signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        launch.finish()
    result = job.run("--resume", *filter_command(batch))
    assert (result.returncode, job.answers) == (1, in_capitals(lines)), result.stderr
