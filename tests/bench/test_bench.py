"""`bench` and `tune` through the real launcher. The workers print metrics that follow from what they got."""

import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from tests.bench.conftest import QUICK
from tests.support.running import SERVE, WORKER, alive, assert_refused, free_ports, run, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

METRIC = "--metric", r"rate (\d+)"
# 100 for a pinned worker, 30 with OMP_NUM_THREADS alone, and otherwise 10.
RATED = "sh", "-c", "r=${OMP_NUM_THREADS:+30}; r=${CPULAUNCH_WORKER_CPUS:+${PINNED:-100}}${r:+ $r}; echo rate ${r:-10}"


def values(document):
    return {arm["name"]: [sample["value"] for sample in arm["samples"]] for arm in document["arms"]}


def test_the_arms_really_differ_and_their_metrics_are_summed(bench):
    document, shown = bench(*METRIC, "--", *RATED, env={"CPULAUNCH_NINSTANCES": "2"})
    assert values(document) == {"default": [20, 20], "omp1": [60, 60], "pinned": [200, 200]}
    assert (document["schema"], document["winner"], document["complete"]) == (2, "pinned", True)
    assert [len(arm["plan"]["workers"]) for arm in document["arms"]] == [2, 2, 2]
    assert document["machine"]["brand"]
    assert "no SMT" in document["left_out"][0]["reason"]
    assert "winner: pinned, 3.33x as fast as omp1" in shown


def test_options_from_variables_reach_a_trial_once_and_an_arm_can_add_to_them(bench):
    command = "sh", "-c", "echo rate $A$B$CPULAUNCH_WORKER_THREADS"
    own = "--arms", "default,pinned", "--arm", "more=--env B=2 --threads 4"
    document, _ = bench(*METRIC, *own, *command, env={"CPULAUNCH_ENV": "A=1", "CPULAUNCH_THREADS": "3"})
    assert values(document) == {"default": [1, 1], "pinned": [13, 13], "more": [124, 124]}
    assert document["arms"][2]["options"] == ["--threads", "4", "--env", "A", "--env", "B"]


@pytest.mark.parametrize("verb", ["bench", "tune"])
def test_no_report_holds_the_value_of_a_variable(bench, tmp_path, verb):
    inherited = dict.fromkeys(["PYTHONPATH", "KMP_BLOCKTIME", "OMP_PLACES", "MKL_NUM_THREADS"], "hush")
    inherited |= {"LD_PRELOAD": "hush.so", "CPULAUNCH_ENV": "TOKEN=hush GOMAXPROCS=hush"}
    reports = "--markdown", tmp_path / "out.md", "--svg", tmp_path / "out.svg"
    options = "--hide-other-cpus", "--memory-allocator", "default", "--omp-runtime", "default"
    if verb == "bench":
        options += "--arms", "default", "--arm", "own=--env=KEY=hush=hush"
    # A candidate of `tune` fails, with the value as its last words.
    code = '[ "$KEY$OMP_NUM_THREADS" != 2 ] || { echo $TOKEN; exit 1; }; echo rate ${#TOKEN}'
    document, shown = bench(*METRIC, *reports, *options, "sh", "-c", code, verb=verb, env=inherited)
    assert [path.name for path in tmp_path.iterdir() if "hush" in path.read_text()] == []
    arm = document["arms"][-1]
    stored = arm["plan"]["workers"][0]["env"]
    assert (stored["TOKEN"], stored["CPULAUNCH_WORKER_RANK"], arm["samples"][0]["value"] % 4) == (None, "0", 0)
    assert [name for name, value in stored.items() if "CPULAUNCH_ENV" in (value or "")] == []  # nor its checksum
    if verb == "tune":
        assert "--env TOKEN --env" in document["launch_command"]
        assert "last output of 1 x 2" in shown
        assert "--env TOKEN=hush" in shown.splitlines()[-1]


def test_a_report_names_another_launch_by_its_pid_alone(bench, launch, tmp_path):
    other = launch("-n", 2, "--", "sh", "-c", "echo up; sleep 600 # hush")
    other.expect("^up", 2)
    _, shown = bench("--arms", "pinned", "--markdown", tmp_path / "out.md", "true")
    for report in shown, *(path.read_text() for path in tmp_path.iterdir()):
        assert (f"launch {other.pid}" in report, "hush" in report) == (True, False)


def test_an_arm_that_differs_only_in_supervision_is_measured(bench):
    assert list(values(bench("--arms", "pinned", "--arm", "brisk=--grace 1", "true")[0])) == ["pinned", "brisk"]


def test_a_worker_that_talks_like_the_launcher_does_not_shift_the_blame():
    code = "echo 'cpulaunch: worker 0 is to blame' >&2; [ $CPULAUNCH_WORKER_RANK = 0 ] || { echo boom; exit 3; }"
    assert "| boom" in run("bench", "-n", 2, "sh", "-c", code).stderr


def test_pinning_can_lose_and_can_tie(bench):
    assert bench(*METRIC, "--lower-is-better", "--arms", "pinned,default", "--", *RATED)[0]["winner"] == "default"
    document, shown = bench(*METRIC, "--arms", "default,pinned", "--env", "PINNED=10", "--", *RATED)
    assert document["winner"] is None
    assert "no clear winner" in shown


def test_plain_arms_get_no_more_cpus_than_the_pinned_one_whatever_the_folder_holds(bench, tmp_path):
    (tmp_path / "typing.py").write_text("")
    command = "sh", "-c", "unset OMP_NUM_THREADS; echo rate $(nproc)"
    document, _ = bench(*METRIC, "--reserve-cores", 1, "--arms", "default,pinned", *command, cwd=tmp_path)
    assert values(document) == {"default": [1, 1], "pinned": [1, 1]}


def test_a_divided_job_takes_as_long_as_its_slowest_worker(bench):
    options = "-n", 2, "--arms", "pinned", "--split-work", "--lower-is-better"
    assert values(bench(*METRIC, *options, "sh", "-c", "echo rate 1$CPULAUNCH_WORKER_RANK")[0]) == {"pinned": [11, 11]}


def test_wall_time_and_resource_use(bench):
    code = "import time; held = b'x' * (64 << 20); time.sleep(0.4)"
    sample = bench("-n", 2, "--arms", "pinned", "--rounds", 1, sys.executable, "-c", code)[0]["arms"][0]["samples"][0]
    assert sample["value"] == sample["wall_seconds"] >= 0.4
    assert sample["peak_memory_bytes"] > 128 << 20
    assert sample["cpu_seconds"] > 0


def test_proportional_memory_counts_shared_pages_once(bench):
    code = "import os, time; held = b'x' * (64 << 20); os.fork(); os.fork(); time.sleep(2.5)"
    document, shown = bench("--arms", "pinned", "--rounds", 1, sys.executable, "-c", code)
    sample = document["arms"][0]["samples"][0]
    assert 64 << 20 < sample["peak_pss_bytes"] < sample["peak_memory_bytes"] / 2
    assert "PSS" in shown


def test_users_text_stays_text_in_every_report(bench, tmp_path):
    name, argument = "<img src>|*a*&\x1b[2J", b"```</text>\xff\n# title"
    reports = "--markdown", tmp_path / "out.md", "--svg", tmp_path / "out.svg"
    own = "--arms", "default", "--arm", f"{name}=--env PINNED=500"
    document, shown = bench(*METRIC, *reports, *own, "--", *RATED, argument)
    assert document["winner"] == name
    assert "\x1b" not in shown
    markdown = (tmp_path / "out.md").read_text()
    assert r"| &lt;img src&gt;\|\*a\*&amp;" in markdown
    assert "\n# title" not in markdown
    assert "\n````\n" in markdown
    chart = ElementTree.parse(tmp_path / "out.svg")
    assert any(text.startswith("<img src>|*a*&") for text in chart.getroot().itertext())


@pytest.mark.parametrize(
    ("options", "code", "fragments"),
    [
        ([], "echo rate 999; [ $CPULAUNCH_WORKER_RANK = 0 ] || { echo boom >&2; exit 3; }", ["status 3", "| boom"]),
        ([], "echo nothing useful", ["matches nothing", "| nothing useful"]),
        (["--timeout", 3], "echo rate 999; exec sleep 600", ["timed out", "| rate 999"]),
        (["--client", "true"], "echo no server", ["ended before the client", "| no server"]),
    ],
)
def test_a_trial_that_goes_wrong_fails_the_run(options, code, fragments, tmp_path):
    result = run("bench", "-n", 2, *METRIC, *options, "--json", tmp_path / "out.json", "sh", "-c", code)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (125, "", [])
    assert all(fragment in result.stderr for fragment in fragments), result.stderr


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["--metric", "("], "regular expression"),
        (["--arms", "fast"], "no arm named"),
        (["--arm", "mine=--thread 2"], "--threads"),
        (["--arm", "mine=--restart always"], "cannot use --restart"),
        (["--arm", "mine=rm -rf"], "launch options"),
        (["--arm", "pinned=--threads 2"], "already"),
        (["--json", "/no/such/folder/out.json"], "cannot write"),
        (["--baseline", "/"], "cannot read"),
        (["--baseline", __file__], "not a whole benchmark result"),
        (["--max-regression", "5"], "--baseline"),
        (["--client", "wrk | tee log"], "no shell"),
        (["--against", "cd old && true"], "no shell"),
        (["--against", " "], "no command"),
        (["--against", "true", "--rounds", "1"], "one round"),
        (["--baseline", "out.json", "--svg", "out.json"], "overwrite"),
        (["--against", "true", "--arm", "pinned (old)=--threads 7"], "needs the name"),
    ],
)
def test_bad_input_is_refused_before_any_trial(arguments, fragment):
    assert_refused(run("bench", *arguments, "--", "true"), fragment)


def test_ctrl_c_keeps_what_was_measured_and_leaves_no_worker(launch, tmp_path):
    third_hangs = f'echo >>{tmp_path}/runs; echo rate 5; [ $(wc -l <{tmp_path}/runs) -lt 3 ] || exec "$@"'
    arguments = *QUICK, *METRIC, "--json", tmp_path / "out.json", "sh", "-c", third_hangs, "sh", *WORKER, "serve"
    running = launch("bench", *arguments)
    running.expect("omp1: 5")
    until(lambda: len((tmp_path / "runs").read_text()) == 3, "the third trial")
    family = psutil.Process(running.pid).children(recursive=True)
    assert len(family) >= 3  # the launcher, its guard and the worker
    running.signal(signal.SIGINT)
    assert running.finish() == 130
    document = json.loads((tmp_path / "out.json").read_text())
    assert (values(document), document["complete"]) == ({"default": [5], "omp1": [5]}, False)
    assert not any(alive(member.pid) for member in family)


def test_a_baseline_fails_the_run_only_on_a_regression(bench, tmp_path):
    arguments = *METRIC, "--arms", "default,pinned", "--", *RATED
    (tmp_path / "before.json").write_text(json.dumps(bench(*arguments)[0]), encoding="utf-8-sig")
    compared = "--baseline", tmp_path / "before.json", "--max-regression", 10, *arguments
    assert "not shown either way" in bench(*compared, env={"PINNED": "95"})[1]
    assert bench(*compared, env={"PINNED": "80"}, status=1)[0]["baseline"][0]["change"]["value"] == pytest.approx(0.8)


def test_a_model_that_is_slower_in_every_arm_fails_the_run(bench, tmp_path):
    arguments = *METRIC, "--arms", "default,pinned", "--", "sh", "-c", "echo rate $RATE"
    bench(*arguments, env={"RATE": "60"})
    compared = "--baseline", tmp_path / "out.json", "--max-regression", 10, *arguments
    document, shown = bench(*compared, env={"RATE": "20"}, status=1)
    assert "0.33x the baseline's speed" in shown
    assert "no regression" not in shown
    assert document["history"][0]["arms"]["pinned"]["scores"] == [60, 60]


@pytest.mark.parametrize(("rate", "status"), [(95, 0), (50, 1)])
def test_against_gates_on_two_versions_under_the_same_launch(bench, tmp_path, rate, status):
    (tmp_path / "work").write_text('echo "$2$CPULAUNCH_WORKER_THREADS" >>order; echo rate $1')
    options = "--threads", 3, "--against", "sh work 100 old", "--max-regression", 10
    document, _ = bench(*METRIC, *options, "sh", "work", rate, "new", status=status, cwd=tmp_path)
    assert (tmp_path / "order").read_text().split() == ["old3", "new3", "new3", "old3"]
    assert document["against"]["comparisons"][0]["change"]["value"] == pytest.approx(rate / 100)


def test_a_check_that_noise_leaves_open_uses_all_its_rounds_and_passes(tmp_path):
    alternating = "echo >>runs; echo rate $((77 + $(wc -l <runs) % 2 * 53))"
    options = "--against", "echo rate 100", "--max-regression", 10, "--warmup", 0
    result = run("bench", *METRIC, *options, "sh", "-c", alternating, cwd=tmp_path)
    assert (result.returncode, "18 rounds" in result.stdout) == (0, True), result.stdout
    assert "not shown either way: pinned runs at 1.00x the old version's speed, and noise could hide" in result.stdout


def test_a_missing_older_version_is_refused():
    assert_refused(run("bench", "--against", "old/work.py", "true"), "--against", "old/work.py", status=127)


def test_error_pages_do_not_count_as_speed():
    port = free_ports()
    options = "--listen", f"127.0.0.1:{port}", "--arms", "pinned", "--metric", r"Requests/sec: +([\d.]+)"
    client = "--client", "echo '  Non-2xx or 3xx responses: 4120\nRequests/sec: 4120'"
    result = run("bench", *options, *client, SERVE, env={"PORT": str(port)})
    assert result.returncode == 125
    assert "failed requests (Non-2xx or 3xx responses: 4120)" in result.stderr


CLIENT = """
import json, os, sys, urllib.request
ports = [int(sys.argv[1]) + rank * int(sys.argv[2]) for rank in (0, 1)] * 15
assert len(os.listdir(sys.argv[3])) == 2, "the client started before a worker did"
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print("rate", len({json.load(opener.open(f"http://127.0.0.1:{port}"))["pid"] for port in ports}))
"""


@pytest.mark.parametrize("ports", ["--listen", "--base-port", "--env"])
def test_the_client_waits_until_every_worker_serves(bench, tmp_path, ports):
    (tmp_path / "client.py").write_text(CLIENT)
    (tmp_path / "up").mkdir()
    port = free_ports(2)
    option = {"--listen": f"127.0.0.1:{port}", "--base-port": port, "--env": f"FIRST={port}"}[ports]
    client = (
        f"python {tmp_path}/client.py {port if ports == '--env' else '{port}'} {int(ports != '--listen')} {tmp_path}/up"
    )
    rank = "$CPULAUNCH_WORKER_RANK"
    own_port = {"--listen": port, "--base-port": "$PORT", "--env": f"$((FIRST + {rank}))"}[ports]
    slow_start = f"sleep {rank}; touch {tmp_path}/up/{rank}; PORT={own_port} exec python {SERVE}"
    options = "-n", 2, ports, option, "--arms", "pinned", "--rounds", 1, "--client", client
    assert values(bench(*options, *METRIC, "sh", "-c", slow_start)[0]) == {"pinned": [2]}


def test_plain_copies_of_an_ordinary_server_get_the_port_of_listen_too(bench):
    port = free_ports()
    options = "-n", 2, "--listen", f"127.0.0.1:{port}", "--arms", "default", "--rounds", 1, "--client", "echo rate 7"
    assert values(bench(*options, *METRIC, SERVE, env={"PORT": str(port)})[0]) == {"default": [7]}


def test_the_client_runs_on_the_reserved_cores(bench, two_cpus):
    client = "python -c 'import os; print(\"rate\", sum(cpu + 1 for cpu in os.sched_getaffinity(0)))'"
    options = "--reserve-cores", 1, "--listen", "127.0.0.1:0", "--arms", "pinned", "--rounds", 1, "--client", client
    own_port = "--expand", "--env", "PORT={port}"
    assert values(bench(*options, *METRIC, *own_port, SERVE)[0]) == {"pinned": [two_cpus[1] + 1]}


def test_tune_ends_with_a_command_that_can_be_pasted(bench, tmp_path):
    code = 'echo "rate $((10 + OMP_NUM_THREADS)) delay $((9 / OMP_NUM_THREADS)) $0"'
    fixed = "--memory-allocator", "default", "--omp-runtime", "default", "--matmul", "auto"
    fixed += "--latency", r"delay (\d+)"
    arguments = *METRIC, *fixed, "--svg", tmp_path / "out.svg", "--", "sh", "-c", code, "it's\n$(two) lines"
    document, shown = bench(*arguments, verb="tune")
    assert document["winner"] == "2 x 1"
    pasted = subprocess.run(["bash", "-c", shown.splitlines()[-1]], capture_output=True, text=True)
    assert pasted.stdout == "rate 11 delay 9 it's\n$(two) lines\n" * 2
    assert len(ElementTree.parse(tmp_path / "out.svg").findall(".//{*}circle")) == 3
    assert "--ninstances 1 --" in bench("--max-latency", 5, *arguments, verb="tune")[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--input", ""], "not a file"), (["--input", __file__, "--arm", "x=--base-port 8000"], "has no --base-port")],
)
def test_input_needs_a_file_and_arms_that_map_could_run(options, cause):
    assert_refused(run("bench", *options, "cat"), cause)
