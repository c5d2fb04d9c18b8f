"""Bad lines, bad programs, and programs that print too much or too little."""

import signal
import sys

import pytest

from tests.mapping.conftest import IN_BATCHES, LINE_BY_LINE, READERS, filter_command, in_capitals, numbered
from tests.support.running import assert_refused, until

NO_CORE = "sh", "-c", 'ulimit -c 0; exec "$@"', "sh"


@pytest.mark.parametrize("batch", READERS)
def test_the_lines_that_kill_a_worker_are_found_and_all_others_are_answered(job, batch):
    lines = job.write(numbered(150, at1="bad first", at77="crash", at150="bad last"))
    result = job.run(*filter_command(batch), before=NO_CORE)
    assert (result.returncode, job.answers) == (1, in_capitals(lines)), result.stderr
    reports = {line.split()[2]: line for line in result.stderr.splitlines() if line.startswith("cpulaunch: line ")}
    assert sorted(reports) == ["1", "150", "77"]
    assert (reports["150"].endswith("ValueError: cannot use last"), "SIGABRT" in reports["77"]) == (True, True)
    assert result.stderr.endswith("3 lines failed: 1, 77, 150\n")


@pytest.mark.parametrize("batch", READERS)
def test_a_worker_that_dies_by_chance_costs_no_line(job, batch):
    lines = job.write(numbered(100, at50="once marker"))
    assert (job.run(*filter_command(batch)).returncode, job.answers) == (0, in_capitals(lines))


@pytest.mark.parametrize("first", [1, 41])
def test_a_run_of_bad_lines_does_not_stop_the_job(job, first):
    lines = job.write(numbered(50, **{f"at{number}": "bad" for number in range(first, first + 10)}))
    assert (job.run(*filter_command()).returncode, job.answers) == (1, in_capitals(lines))


@pytest.mark.parametrize(
    ("code", "fragment"),
    [
        ("import nothing", "before it read a line, and is not started again; its last error output"),
        ("pass", "exited with status 0 before it read a line"),
        ("input(); 1 / 0", "failed on every line"),
        ("import sys; sys.stdin.read(); 1 / 0", "failed on every line"),
        ("input(); print('no model'); raise SystemExit(1)", "failed on every line"),
    ],
)
def test_a_program_that_fails_on_everything_stops_the_job_and_leaves_no_output(job, code, fragment):
    job.write(numbered(5000))
    result = job.run("--", sys.executable, "-Sc", f"open('starts', 'a').write('.'); {code}")
    assert (result.returncode, job.answers, fragment in result.stderr) == (125, [], True), result.stderr
    assert len((job.folder / "starts").read_text()) <= 20


def test_a_program_that_breaks_halfway_can_be_resumed_with_no_line_lost(job):
    lines = job.write(numbered(200))
    code = """if True:
        import os, sys
        for line in sys.stdin:
            if line == "line 100\\n":
                open("broken", "w").close()
            assert not os.path.exists("broken")
            print(line.upper(), end="")
    """
    assert job.run("-n", 1, "--", sys.executable, "-Sc", code).returncode == 125
    assert (job.run("--resume", *filter_command()).returncode, job.answers) == (0, in_capitals(lines))


def test_the_other_workers_finish_if_one_cannot_load(job):
    lines = job.write(numbered(20))
    result = job.run("--", "sh", "-c", '[ "$CPULAUNCH_WORKER_RANK" = 0 ] && sleep 0.3 && exec cat')
    assert (result.returncode, job.answers, "worker 1 exited with status 1" in result.stderr) == (0, lines, True)


def test_an_error_that_is_printed_among_the_answers_is_no_answer(job):
    lines = job.write(numbered(20, at9="complain"))
    assert (job.run(*filter_command()).returncode, job.answers) == (1, in_capitals(lines))


def test_a_program_that_always_fails_at_its_end_loses_only_a_bad_line(job):
    lines = job.write(numbered(100, at50="bad"))
    result = job.run("--", "sh", "-c", '"$@"; exit 1', "sh", *filter_command(IN_BATCHES)[1:])
    assert (result.returncode, job.answers) == (1, in_capitals(lines))


def test_a_check_that_gets_no_answer_stops_the_job(job):
    job.write([*["bad"] * 4, *["skip"] * 100])
    assert "fewer lines" in job.run("-n", 1, *filter_command()).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "status"), [("iter(lambda: [*islice(sys.stdin, 32)], [])", 0), ("[[*sys.stdin]]", 125)]
)
def test_a_passing_error_at_the_end_loses_nothing_and_is_doubted_only_with_no_count(job, read, status):
    lines = job.write(numbered(150))
    code = f"""if True:
        import os, sys, time
        from itertools import islice
        for line in (line for batch in {read} for line in batch):
            if line == "line 149\\n" and not os.path.exists("failed"):
                time.sleep(1.3)
                sys.exit(open("failed", "w").write("1"))
            print(line, end="")
    """
    assert (job.run("-n", 1, "--", sys.executable, "-Sc", code).returncode, job.answers) == (status, lines)


def test_a_failure_after_the_last_answer_shows_in_the_status(job):
    lines = job.write(numbered(5))
    result = job.run("--", "sh", "-c", "cat; exit 3")
    assert (result.returncode, job.answers, "exited with status 3" in result.stderr) == (1, lines, True)


@pytest.mark.parametrize("batch", READERS)
@pytest.mark.parametrize(("line", "fragment"), [("skip", "fewer lines"), ("twice", "more lines")])
def test_a_wrong_number_of_lines_stops_the_job_and_no_resume_hides_it(job, batch, line, fragment):
    job.write(numbered(300, at100=line))
    result = job.run(*filter_command(batch))
    assert (result.returncode, f"the program prints {fragment} than it reads" in result.stderr) == (125, True)
    assert job.run("--resume", *filter_command(batch)).returncode in (2, 125)


def test_a_greeting_is_found_before_any_answer_is_written(job):
    job.write(["wait never"] * 10)
    result = job.run("--", "sh", "-c", "echo Model loaded; exec cat")
    assert (result.returncode, "beginning with 'Model loaded'" in result.stderr, job.answers) == (125, True, [])


@pytest.mark.slow
def test_an_extra_line_is_found_long_before_the_end(job):
    job.write(["twice" if number == 20 else "sleep 0.01" for number in range(100_000)])
    assert "more lines" in job.run(*filter_command()).stderr
    assert set(job.answers) == {"SLEEP 0.01"}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [LINE_BY_LINE, IN_BATCHES])
def test_a_skipped_line_that_shows_only_in_the_last_status_never_shifts_a_finished_output(job, batch):
    lines = job.write([f"sleep 0.005{number:03}" for number in range(400)])
    lines[10] = "shrug"
    job.write(lines)
    result = job.run(*filter_command(batch))
    expected = ["" if line == "shrug" else line.upper() for line in lines]
    assert (result.returncode, job.answers) == (1, expected) or "fewer lines" in result.stderr
    assert result.returncode in (1, 125)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "line"), [(LINE_BY_LINE, "skip"), (IN_BATCHES, "skip"), (IN_BATCHES, "twice")])
def test_shifted_answers_stay_out_of_the_file_that_a_resume_trusts(job, batch, line):
    lines = job.write(numbered(1000, at500=line, at503="sleep 1.2", at900="wait never"))
    launch = job.start("-n", 1, *filter_command(batch))
    until(lambda: (job.folder / "never.reached").exists() or launch.process.poll())
    launch.signal(signal.SIGKILL)
    launch.finish()
    assert 0 < len(job.answers) < 500
    assert job.answers == in_capitals(lines)[: len(job.answers)]


def test_a_missing_program_is_refused_and_leaves_no_file(job):
    job.write(["a"])
    assert_refused(job.run("--", "no-such-program"), status=127)
    assert not job.output.exists()
