"""`--worker-metrics` on the pages that real servers give: redirected, shared, in OpenMetrics, or very large."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.load import get
from tests.support.running import UNPRIVILEGED, free_ports, require

pytestmark = pytest.mark.peers

PAGES = Path(__file__).with_name("servers") / "pages.py"
OK = "HTTP/1.1 200 OK\r\n\r\n"
HINTS = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
OPEN_METRICS = r"""# TYPE model info
# HELP model The \"model\", a\\b.
model_info{name="a # {b}"} 1
# TYPE phase stateset
# HELP phase The phase.
phase{phase="warm"} 1
# TYPE other unknown
# HELP other Something else.
other 3 1700000000.25
# TYPE work_seconds counter
# UNIT work_seconds seconds
# HELP work_seconds Work.
work_seconds_total{kind="a"} 2.0 # {trace_id="x"} 0.5 1700000000.1
work_seconds_created{kind="a"} 1.7e+09
work_seconds_total{kind="b"} 1.0 1700000000 # {} 1
work_seconds_created{kind="b"} 1.7e+09
# TYPE wait_seconds histogram
# HELP wait_seconds Waiting.
wait_seconds_bucket{le="+Inf"} 1 # {trace_id="y"} 0.1
wait_seconds_count 1
wait_seconds_sum 0.1
wait_seconds_created 1.7e+09
# TYPE held gaugehistogram
# HELP held Held.
held_bucket{le="+Inf"} 2
held_gcount 2
held_gsum 5
# EOF
"""


@pytest.fixture
def serve(launch, tmp_path):
    def start(path, *options, workers=2):
        port = free_ports(2)
        options += "--listen", f"127.0.0.1:{port}", "--metrics", f"127.0.0.1:{port + 1}", "--worker-metrics", path
        running = launch("-n", workers, *options, "--", sys.executable, PAGES, port, tmp_path, before=UNPRIVILEGED)
        running.expect("serves? on")
        running.port, running.scrape = port, lambda: get(port + 1, "/metrics").decode()
        return running

    return start


def redirect(location):
    return f"HTTP/1.1 307 Temporary Redirect\r\nLocation: {location}\r\n\r\n"


def assert_valid(page):
    check = subprocess.run([require("promtool"), "check", "metrics"], input=page, text=True, capture_output=True)
    assert check.returncode == 0, check.stdout + check.stderr


@pytest.mark.parametrize(
    ("variable", "series"),
    [
        ("PROMETHEUS_MULTIPROC_DIR={}", 1),
        ("prometheus_multiproc_dir={}", 1),
        ("PROMETHEUS_MULTIPROC_DIR={}/{{rank}}", 2),
    ],
)
def test_in_multiprocess_mode_each_request_is_counted_once(serve, tmp_path, variable, series):
    for rank in "01":
        (tmp_path / rank).mkdir()
    running = serve("/counted", "--expand", "--env", variable.format(tmp_path))
    for _ in range(10):
        get(running.port)
    page = running.scrape()
    counts = re.findall(r"^requests_total\S* (\S+)$", page, re.MULTILINE)
    assert (len(counts), sum(map(float, counts))) == (series, 10)
    assert_valid(page)


def test_a_redirect_is_followed_only_on_the_same_worker_and_not_for_ever(serve, tmp_path):
    running = serve("/metrics")
    (tmp_path / "metrics_").write_text(OK + "up 1\n")
    elsewhere = f"http://127.0.0.1:{running.port}/metrics/", "//localhost:1/metrics/", "https://localhost/metrics/"
    for location in "http://localhost/metrics/", "/metrics/", "metrics/", "/metrics", *elsewhere:
        (tmp_path / "metrics").write_text(redirect(location))
        assert running.scrape().count("\nup{") == (0 if location in ("/metrics", *elsewhere) else 2), location
    running.expect("redirects more than 5 times")


def test_open_metrics_become_a_valid_page(serve, tmp_path):
    (tmp_path / "metrics").write_text(OK + OPEN_METRICS)
    page = serve("/metrics").scrape()
    assert_valid(page)
    assert {
        r'# HELP model_info The "model", a\\b.',
        "# TYPE model_info gauge",
        'model_info{worker="1",name="a # {b}"} 1',
        "# TYPE phase gauge",
        'other{worker="0"} 3 1700000000250',
        "# TYPE work_seconds_total counter",
        'work_seconds_total{worker="0",kind="a"} 2.0',
        'work_seconds_total{worker="1",kind="b"} 1.0 1700000000000',
        "# TYPE work_seconds_created gauge",
        "# TYPE wait_seconds histogram",
        'held_gsum{worker="1"} 5',
    } <= set(page.splitlines())
    assert page.count("\nwait_seconds_") == 8


def test_health_checks_and_scrapes_skip_interim_answers(serve, tmp_path):
    (tmp_path / "metrics").write_text(HINTS * 2 + OK + "up 1 1700000000000\n")
    assert 'up{worker="1"} 1 1700000000000\n' in serve("/metrics", "--health", "/metrics").scrape()


def test_the_launcher_goes_on_answering_while_it_merges_a_page_of_16_mib(serve, tmp_path):
    lines = (16 << 20) // 64 - 1
    (tmp_path / "metrics").write_text(OK + "".join(f'size{{a="1",b="2",c="{n:039}"}} 1\n' for n in range(lines)))
    running, waits = serve("/metrics", workers=1), []
    with ThreadPoolExecutor() as beside:
        page = beside.submit(running.scrape)
        while not page.done():
            began = time.monotonic()
            get(running.port + 1, "/ready")
            waits.append(time.monotonic() - began)
    assert page.result().count("\nsize{") == lines
    assert max(waits) < sum(waits) / 4
