"""What is read from the output of workers and clients."""

import signal
import time

import pytest

from cpulaunch.bench.load import load_reports
from cpulaunch.bench.measure import Measure, check_pattern, read_number, read_outputs
from cpulaunch.errors import ParseError, TrialError

DOTS = "." * 200_000
BARS = "\r 50%|#####     | 5/10 [00:01<00:01]" * 11_000


@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        (r"([\d.]+) req/s", f"{DOTS}\n12 req/s\n"),
        (r".*speed (\d+)", f"{BARS}\nspeed 12\n"),
        (r".*speed (\d+)", f"speed 3\nspeed 12\n{BARS}"),
    ],
    ids=["dots", "bars first", "bars last"],
)
def test_a_slow_pattern_still_gives_the_last_match(pattern, output):
    assert read_number("--metric", pattern, output, "worker 0", time.monotonic() + 1).value == 12


def test_a_search_that_would_never_end_fails_the_trial():
    with pytest.raises(TrialError, match="too long"):
        read_number("--metric", r"(a+)+b(\d)", "a" * 100, "worker 0", time.monotonic() + 0.1)


def test_the_time_limit_holds_on_one_huge_line_and_with_the_alarm_blocked():
    mask, handler = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM}), signal.getsignal(signal.SIGALRM)
    began = time.monotonic()
    with pytest.raises(TrialError, match="too long"):
        read_number("--metric", r".*speed (\d+)", "x" * (4 << 20), "worker 0", began + 0.1)
    assert signal.SIGALRM in signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert signal.getsignal(signal.SIGALRM) == handler
    assert time.monotonic() - began < 2


def test_a_pattern_may_span_lines():
    assert read_number("--metric", r"total\n +(\d+)", "total\n 1\ntotal\n 2\nother\n 3", "worker 0").value == 2


@pytest.mark.parametrize("pattern", ["(?u)(?a)x", "(?L)x", "x{99999999999999999999}", "(" * 5000], ids=range(4))
def test_a_pattern_that_cannot_compile_is_refused(pattern):
    with pytest.raises(ParseError):
        check_pattern(pattern)


@pytest.mark.parametrize(
    ("pattern", "unit"),
    [
        (r"([\d.]+) requests/s", "requests/s"),
        (r"took ([\d.]+)\s*ms$", "ms"),
        (r"Requests/sec: +([\d.]+)", "Requests/sec"),
        (r"(\d+)", ""),
        (None, "s"),
    ],
)
def test_the_unit_comes_from_the_pattern(pattern, unit):
    assert Measure(pattern).unit == unit


@pytest.mark.parametrize("pattern", [r"99% +([\d.]+)", r"99% +(\S+(?: secs)?)"])
@pytest.mark.parametrize(
    ("printed", "latency"),
    [("1.20s", 1200), ("202.9ms", 202.9), ("750.00us", 0.75), ("1.50m", 90_000), ("0.0123 secs", 12.3)],
)
def test_a_latency_is_in_milliseconds_whatever_unit_follows_it(pattern, printed, latency):
    assert read_number("--latency", pattern, f"  99%  {printed}\n", "wrk") == (pytest.approx(latency), "ms")


@pytest.mark.parametrize(
    ("pattern", "printed", "latency"),
    [
        (r"p95 ([\d.]+)", "p95 1.2e+03 ms", 1200),
        (r"p95 ([\d.]+)", "p95 1,200.5 ms", 1200.5),
        (r"(\d+) ms", "p95 120.5 ms", 120.5),
        (r"p95 ([\d.]+)", "p95 2 minutes", 120_000),
        (r"p95 ([\d.]+)", "p95 1.2 second", 1200),
        (r"([\d.]+)ms", "p95,120ms", 120),
        (r"^(\d+),", "64,300", 64),
    ],
)
def test_a_number_is_read_whole(pattern, printed, latency):
    assert read_number("--latency", pattern, printed, "worker 0").value == latency


@pytest.mark.parametrize("pattern", [r"p95 ([\d.]+)", r"([\d.]+) ?m?s"])
@pytest.mark.parametrize("printed", ["p95 1,200 ms", "p95 1m2.5s"])
def test_or_refused(pattern, printed):
    with pytest.raises(TrialError, match="not a plain number"):
        read_number("--latency", pattern, printed, "worker 0")


def test_a_latency_with_an_unknown_unit_is_not_set_beside_a_known_one():
    outputs = [("worker 0", "p95 900 ms"), ("worker 1", "p95 2 fortnights")]
    with pytest.raises(TrialError, match="now without"):
        read_outputs(Measure(latency=r"p95 (\d+)"), outputs, time.monotonic() + 30)


def test_other_words_are_no_unit():
    assert read_number("--latency", r"p95 (\d+)", "p95 2 samples", "worker 0") == (2, "")


def test_a_metric_in_two_units_is_not_added_up():
    outputs = [("worker 0", "took 900ms"), ("worker 1", "took 1.2s")]
    with pytest.raises(TrialError, match="one unit"):
        read_outputs(Measure(r"took ([\d.]+)", lower_is_better=True), outputs, time.monotonic() + 30)


@pytest.mark.parametrize(
    ("pattern", "percentile"),
    [(r"99% +(\S+)", 99), (r"p95 ([0-9.]+)", 95), (r"99\.900% +(\S+)", 99.9), (r"mean ([0-9]{1,99})", None)],
)
def test_the_percentile_that_a_pattern_names(pattern, percentile):
    assert Measure(latency=pattern).percentile == percentile


WRK = "  400 requests in 1.00s, 1.00KB read\n"
ERRORS = "Status code distribution:\n  [200]\t50 responses\n\nError distribution:\n"


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ("  Non-2xx or 3xx responses: 4120", WRK),
        ("  0 requests in 1.00s, 0.00B read", WRK),
        (f"{WRK}Socket errors: connect 0, read 400, write 0, timeout 0", WRK),
        (
            f"{WRK}Socket errors: connect 3, read 0, write 0, timeout 0",
            f"{WRK}Socket errors: connect 0, read 0, write 0, timeout 7",
        ),
        ("Non-2xx responses:      100", "Failed requests:        0"),
        (" (Connect: 0, Receive: 0, Length: 75, Exceptions: 0)", "Total transferred:      100 bytes"),
        ("Total transferred:      0 bytes", "Document Length:        0 bytes"),
        ("  [404]\t200 responses", "  [200]\t404 responses"),
        (f'{ERRORS}  [150]\tGet "http://127.0.0.1:8000/": EOF', f"{ERRORS}  [8] aborted due to deadline"),
        (f"{ERRORS}  [8] aborted due to deadline\n  [3] connection error", "[1] a line of some other client"),
        ("status codes: 0 2xx, 0 3xx, 10 4xx, 0 5xx", "status codes: 10 2xx, 0 3xx, 0 4xx, 0 5xx"),
        ("requests: 9 total, 9 done, 5 succeeded, 4 failed, 0 errored", "requests: 9 total, 9 succeeded, 0 failed"),
        ("others - 12", "others - 0"),
        ("12 errors (0 timeouts)", "0 errors (0 timeouts)"),
        ("Success  [ratio]  99.50%", "Success  [ratio]  100.00%"),
        ("  http_req_failed....: 100.00% 5 out of 5", "  http_req_failed....: 0.00% 0 out of 5"),
    ],
)
def test_a_load_generators_failures_are_seen(bad, good):
    assert load_reports.read(f"Running\n{bad}\nRequests/sec: 9\n").failure == " ".join(bad.splitlines()[-1].split())
    assert load_reports.read(f"Running\n{good}\nRequests/sec: 9\n").failure is None
