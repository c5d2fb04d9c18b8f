"""Lines reach the workers as those are ready, and the answers come out in order."""

import json
import os
import pty
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from cpulaunch.mapping.lines import MAX_LINE_BYTES
from tests.mapping.conftest import ALL_AT_ONCE, IN_BATCHES, READERS, filter_command, in_capitals, numbered
from tests.support.running import CPULAUNCH, UNPRIVILEGED, Transcript, assert_refused, run, run_json, until, words


@pytest.mark.parametrize("batch", READERS)
def test_each_way_of_reading_gives_the_answers_in_order(job, batch):
    lines = job.write(numbered(3001, at1="", at70="", at71="", at3001=""))
    assert job.run(*filter_command(batch), before=UNPRIVILEGED).returncode == 0
    assert job.answers == in_capitals(lines)


@pytest.mark.usefixtures("two_cpus")
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", b""),
        (b"\n\n", b"\n\n"),
        (b"a\r\n\r\nb\r\n", b"<a\r>\n\r\n<b\r>\n"),
        (b"\xef\xbb\xbfa\n\xff\x01 \\\n \nlast", b"<\xef\xbb\xbfa>\n<\xff\x01 \\>\n< >\n<last>\n"),
    ],
)
def test_bytes_pass_unchanged_from_stdin_to_stdout_and_an_empty_line_is_not_sent(data, expected):
    script = 'while IFS= read -r line; do printf "<%s>\\n" "$line"; done'
    result = run("map", "-n", 2, "--", "sh", "-c", script, input=data, text=False, env={"LC_ALL": "C"})
    assert (result.returncode, result.stdout) == (0, expected)


@pytest.mark.parametrize(
    "command",
    [
        ("sed", "s/line/LINE/"),  # buffers its output
        ("sh", "-c", "read -r line && echo $line | tr a-z A-Z"),  # ends after one line
        (sys.executable, "-Sc", "import sys; sys.stdout.write(sys.stdin.read().upper().rstrip())"),
    ],
)
def test_other_habits_of_filters(job, command):
    lines = job.write(numbered(7))
    assert (job.run("--", *command).returncode, job.answers) == (0, in_capitals(lines))


def test_no_read_ends_inside_a_character(job):
    lines = job.write(["日本語" * count for count in (1, 2, 3000)])
    code = "import os\nwhile data := os.read(0, 1 << 16): print(data.decode(), end='')"
    assert (job.run("--", sys.executable, "-X", "utf8", "-Sc", code).returncode, job.answers) == (0, lines)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_worker_that_never_loads_holds_up_no_batch(job):
    lines = job.write(numbered(100))
    never = "--", "sh", "-c", '[ "$CPULAUNCH_WORKER_RANK" = 1 ] && exec sleep 600; exec "$@"', "sh"
    assert (job.run(*never, *filter_command(IN_BATCHES)[1:]).returncode, job.answers) == (0, in_capitals(lines))


def test_a_worker_that_gets_no_line_cannot_spoil_the_job(job):
    job.write(["a"])
    code = "import sys; print('\\n'.join(sys.stdin.read().split()))"  # prints a line even for no input
    assert (job.run("--", sys.executable, "-Sc", code).returncode, job.answers) == (0, ["a"])


def test_workers_load_once_on_their_own_cores_and_a_late_one_gets_its_half(job, two_cpus):
    job.write(numbered(12))
    assert job.run(*filter_command(ALL_AT_ONCE), env={"SHOW_WORKER": "1", "LATE": "1"}).returncode == 0
    shares = {answer.partition(" ")[2]: count for answer, count in Counter(job.answers).items()}
    assert (shares, len(set(job.answers))) == ({f"1 {cpu}": 6 for cpu in two_cpus}, 2)


def test_a_slow_line_holds_up_no_other_even_one_that_waits_behind_it(job):
    job.write(["wait go", *(f"touch done-{number}" for number in range(2, 13))])
    launch = job.start(*filter_command())
    until(lambda: all((job.folder / f"done-{number}").exists() for number in range(2, 13)), "all other lines")
    assert job.answers == []
    (job.folder / "go").touch()
    assert (launch.finish(), len(job.answers)) == (0, 12)


def test_a_slow_batch_holds_up_no_other_worker(job):
    lines = job.write(numbered(2000, at1="wait go", at2000="touch go"))
    assert (job.run(*filter_command(IN_BATCHES)).returncode, job.answers) == (0, in_capitals(lines))


@pytest.mark.slow
def test_memory_stays_the_same_while_one_line_is_stuck(job):
    def peak_memory(count):
        job.write([f"wait go-{count}", *["x" * 200] * count, f"touch end-{count}"])
        job.output.unlink(missing_ok=True)
        launch = job.start(*filter_command())
        until((job.folder / f"end-{count}").exists, "the last line")
        resident = psutil.Process(launch.pid).memory_info().rss
        (job.folder / f"go-{count}").touch()
        assert (launch.finish(), len(job.answers)) == (0, count + 2)
        return resident

    assert peak_memory(150_000) < peak_memory(30_000) + (4 << 20)  # The answers are 24 MB more.


def test_a_line_may_be_as_long_as_the_limit_and_no_longer(job):
    job.input.write_bytes(b"a\n" + b"x" * (3 << 20) + b"\nb\n")
    assert (job.run("--", "cat").returncode, job.output.read_bytes()) == (0, job.input.read_bytes())
    with job.input.open("ab") as file:
        file.truncate(file.tell() + MAX_LINE_BYTES + 1)
    result = job.run("--resume", "--", "cat")
    assert (result.returncode, "line 4 of" in result.stderr, "longer than 64 MiB" in result.stderr) == (2, True, True)


@pytest.mark.usefixtures("two_cpus")
def test_answers_come_while_the_input_is_open_and_a_reader_may_leave():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words([CPULAUNCH, "map", "-qn", 2, *filter_command()]), bufsize=0, **pipes) as process:
        process.stdin.write(b"one\n")
        Transcript(process.stdout.fileno()).expect("ONE")
        process.stdout.close()
        process.stdin.write(b"two\n")
        assert (process.wait(30), process.stderr.read()) == (141, b"")


@pytest.mark.usefixtures("two_cpus")
def test_a_reader_that_is_slow_to_begin_gets_everything(job):
    job.write(["x" * 99] * 40_000)
    pipeline = f"{CPULAUNCH} map -n 2 -- cat < in.txt | (sleep 0.7; cmp - in.txt)"
    assert subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], cwd=job.folder, timeout=30).returncode == 0


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(job):
    job.write([*["sleep 0.02"] * 30, "wait go"])
    terminal, other_end = pty.openpty()
    with subprocess.Popen(words([CPULAUNCH, *job.options, *filter_command()]), stderr=other_end, cwd=job.folder):
        os.close(other_end)
        screen = Transcript(terminal)
        try:
            screen.expect(r"\r\x1b\[K\[#+-+\] answered: \d+ \(\d+%\), [\d.]+ lines/s, 0:00:\d\d left")
        finally:
            (job.folder / "go").touch()
        screen.expect(r"\r\x1b\[Kcpulaunch: map is done: 31 lines")
    os.close(terminal)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_log_gets_a_line_now_and_then(job):
    job.write(["a", "wait go"])
    [line] = job.start("--log-format", "json", *filter_command()).expect(r'^.*"progress".*$')
    assert json.loads(line)["message"].startswith("answered: 1 (")


def test_preloaded_workers_are_forked_and_the_template_takes_no_line(job):
    (job.folder / "heavy.py").write_text("import os; print('importing'); loaded_in = os.getpid()")
    code = "import sys, os, heavy\nfor line in sys.stdin: print(line.strip(), heavy.loaded_in != os.getpid())"
    (job.folder / "work.py").write_text(code)
    lines = job.write(numbered(50))
    result = job.run("--preload-module", "heavy", "--", sys.executable, "work.py")
    assert (result.returncode, job.answers) == (0, [f"{line} True" for line in lines]), result.stderr


@pytest.mark.parametrize("options", [("-n", "auto"), ("--start", "in-turn"), ("-n", 1)])
def test_other_ways_to_start(job, options):
    lines = job.write(numbered(100))
    assert (job.run(*options, *filter_command(IN_BATCHES)).returncode, job.answers) == (0, in_capitals(lines))


def test_a_dry_run_touches_no_file(job):
    assert len(run_json(*job.options, "--dry-run", "--json", "--", "cat")["workers"]) == 2
    assert os.listdir(job.folder) == []


def test_a_running_job_cannot_be_scaled(job):
    job.write(["wait go"])
    launch = job.start(*filter_command())
    until((job.folder / "go.reached").exists)
    assert_refused(launch.scale(1), "--resume")


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        (("--input", "missing"), "cannot read 'missing'"),
        (("--input", "."), "is a folder"),
        (("--output", "."), "cannot write '.'"),
        (("--output", "no/such"), "cannot write 'no/such'"),
        (("--output", "in.txt"), "the same file"),
        (("--output", "-", "--resume"), "add --output"),
        (("--restart", "always"), "no such option"),
    ],
)
def test_bad_usage_is_refused_before_any_worker_starts(job, options, fragment):
    job.write(["a"])
    assert_refused(job.run(*options, "--", "cat"), fragment)
    assert job.input.read_text() == "a\n"


def test_utf_16_is_refused(job):
    job.input.write_text("a\nb\n", encoding="utf-16")
    result = job.run("--", "cat")
    assert (result.returncode, "save it as UTF-8" in result.stderr, job.answers) == (2, True, [])
