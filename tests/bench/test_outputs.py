"""What is read from the output of workers and clients."""

import time

import pytest

from cpulaunch.bench import load_reports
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


@pytest.mark.parametrize(("output", "latency"), [("p95 2 s", (2, "s")), ("p95 2 samples", (2, ""))])
def test_a_latency_has_the_unit_that_follows_it(output, latency):
    assert read_outputs(Measure(latency=r"p95 (\d+)"), [("worker 0", output)], time.monotonic() + 30)[1] == latency


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ("  Non-2xx or 3xx responses: 4120", "  Socket errors: connect 0, read 9, write 0, timeout 0"),
        ("  0 requests in 1.00s, 0.00B read", "  10 requests in 1.00s, 1.00KB read"),
        ("Non-2xx responses:      100", "Failed requests:        0"),
        (" (Connect: 0, Receive: 2, Length: 0, Exceptions: 0)", " (Connect: 0, Receive: 0, Length: 7, Exceptions: 0)"),
        ("  [404]\t200 responses", "  [200]\t404 responses"),
        ("status codes: 0 2xx, 0 3xx, 10 4xx, 0 5xx", "status codes: 10 2xx, 0 3xx, 0 4xx, 0 5xx"),
        ("Success  [ratio]  99.50%", "Success  [ratio]  100.00%"),
        ("  http_req_failed....: 100.00% 5 out of 5", "  http_req_failed....: 0.00% 0 out of 5"),
    ],
)
def test_a_load_generators_failures_are_seen(bad, good):
    assert load_reports.failure(f"Running\n{bad}\nRequests/sec: 9\n") == " ".join(bad.split())
    assert load_reports.failure(f"Running\n{good}\nRequests/sec: 9\n") is None
