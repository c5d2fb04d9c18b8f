"""Latency in a gate, and what a run may not rest a verdict on. The figures are printed, not measured."""

import json
import random
import sys
from pathlib import Path

import pytest

from cpulaunch.bench import doubts
from cpulaunch.bench.gate import result_file
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.report import gate_summary
from tests.bench.gate.nights import night
from tests.support.running import SERVE, free_ports, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

BOTH = "--metric", r"rate (\d+)", "--latency", r"p95 ([\d.]+)"
WRK = "--metric", r"Requests/sec: +([\d.]+)", "--latency", r"99% +([\d.]+)"


def wrk(requests, latency, more=""):
    port = free_ports()
    report = f"echo '  99%  {latency}\n  {requests} requests in 3.0s, 1MB read\n{more}\nRequests/sec: 100'"
    return *WRK, "--listen", f"127.0.0.1:{port}", "--env", f"PORT={port}", "--client", report, "-n", 2, "--", SERVE


@pytest.mark.parametrize(("latency", "status"), [("52ms", 0), ("0.5s", 1)])
def test_a_gate_checks_the_latency_against_an_older_version(bench, latency, status):
    options = "--against", "echo rate 9 p95 50ms", "--max-regression", 10
    document, shown = bench(*BOTH, *options, "echo", "rate 9 p95", latency, status=status)
    assert ("the latency of pinned is 10.00x the old version's" in shown) is bool(status)
    assert ([one["measure"] for one in document["against"]["comparisons"]], "latency (ms)" in shown) == (
        ["speed", "latency"],
        True,
    )


def test_and_against_earlier_nights_of_which_the_first_passes(bench, tmp_path):
    arguments = *BOTH, "--arms", "pinned", "--baseline", tmp_path / "out.json", "--", "sh", "-c", "echo rate 9 p95 $P95"
    assert "passed: this is the first run" in bench(*arguments, env={"P95": "50"})[1]
    assert bench(*arguments, env={"P95": "51"})[0]["history"][0]["arms"]["pinned"]["latencies"] == [50, 50]
    assert "the latency of pinned is 9.90x" in bench(*arguments, env={"P95": "500"}, status=1)[1]


def test_and_against_its_limit(bench):
    options = "--against", "echo rate 9 p95 500", "--max-latency", "200ms"
    assert "over the latency limit" in bench(*BOTH, *options, "echo", "rate 9 p95 500", status=1)[1]


def test_a_latency_that_schema_1_kept_in_seconds_is_converted(tmp_path):
    document = json.loads(Path(__file__).parents[1].joinpath("stored/bench-749c8ce.json").read_text())
    for sample in document["arms"][0]["samples"]:
        sample.update(latency=1.2, latency_unit="s")
    (tmp_path / "old.json").write_text(json.dumps(document))
    loaded = result_file.load(
        str(tmp_path / "old.json"), Measure(r"rate (\d+)", latency=document["measure"]["latency"])
    )
    assert (document["schema"], loaded.nights[-1].arms["default"].latencies) == (1, [1200, 1200])


def test_timeouts_put_a_candidate_over_the_limit_and_otherwise_fail_the_trial(bench):
    arguments = wrk(1000, "21.8ms", "Socket errors: connect 0, read 0, write 0, timeout 50")
    document, shown = bench("--max-latency", 200, "--budget", 2, *arguments, verb="tune", status=1)
    assert ("over the limit" in shown, "unbeaten" in shown, document["explored"][0]["samples"][0]["value"]) == (
        True,
        False,
        95,
    )
    assert ("less load" in shown, "raise --max-latency" in shown) == (True, False)
    assert "50 timeouts" in run("bench", *arguments).stderr


def test_no_verdict_rests_on_a_p99_of_60_requests(bench):
    document, shown = bench("--max-latency", 200, "--budget", 2, *wrk(60, "20ms"), verb="tune", status=1)
    assert (document["launch_command"], "459 requests, and a trial had 60, which support p92" in shown) == (None, True)
    for limit in [], ["--max-latency", 10]:
        assert "no verdict" in bench("--against", SERVE, *limit, *wrk(60, "20ms"), status=125)[1]


def test_nor_on_a_busy_machine(bench, launch):
    spinners = launch(
        "-n", 12, sys.executable, "-c", "import os\nos.nice(19)\nprint('up', flush=True)\nwhile True: pass"
    )
    spinners.expect("up", 12)
    document, shown = bench("--metric", r"rate (\d+)", "--against", "echo rate 9", "echo", "rate 5", status=125)
    assert ("no verdict: the machine is busy" in shown, document["winner"], document["regressed"]) == (
        True,
        None,
        False,
    )


def test_a_gate_does_not_pass_on_what_bounds_the_client():
    results = night(random.Random(1), speeds={"pinned": 1}, max_regression=5)
    results.samples["pinned"] = [Sample(9, 9, client_bound=True)] * 2
    results.notes += doubts.notes(results.every_arm, 2)
    assert gate_summary.headlines(results)[-1].startswith("no verdict: the built-in client is itself the bottleneck")
