"""The built-in client and peers, against real servers. Nothing here depends on how fast this machine is."""

import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest

from cpulaunch.bench.load import http_load
from cpulaunch.bench.load.capacity import Goal, Offer
from cpulaunch.core.http_request import HttpRequest
from tests.support.running import PATIENCE, ROOT, assert_refused, free_ports, require, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

SERVER = f"{sys.executable} {ROOT}/tests/support/queue_server.py"
ONCE = "--rounds", 1, "--timeout", 20


@pytest.fixture
def port():
    return free_ports(2)


def served_on(port, seconds=0.01, *fault):
    return "--listen", f"127.0.0.1:{port}", "--", *SERVER.split(), port, seconds, *fault


@pytest.mark.parametrize(("final", "failed"), [(b"200 OK", 0), (b"500 Oops", 1)])
def test_the_client_skips_interim_answers(final, failed):
    class Hinting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
            self.wfile.write(b"HTTP/1.1 %s\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n" % final)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hinting) as server:
        threading.Thread(target=server.handle_request).start()
        order = http_load.Order(HttpRequest("GET", "/", {}, None), Goal(5, 1, 1), 0, [server.server_address])
        step = http_load.Client(order).offer(Offer(1000, 1))
    assert (step.failed, step.answer) == (failed, "no" * failed)


def test_requests_come_at_random_wait_for_no_answer_and_count_from_when_they_were_due(monkeypatch):
    arrivals, all_came = [], threading.Event()

    class Holding(BaseHTTPRequestHandler):
        def do_GET(self):
            arrivals.append(time.monotonic())
            if len(arrivals) == 100:
                all_came.set()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" if all_came.wait(PATIENCE) else b"")

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Holding) as server:
        threading.Thread(target=server.serve_forever).start()
        order = http_load.Order(HttpRequest("GET", "/", {}, None), Goal(5, 1, 1), 0, [server.server_address])
        client = http_load.Client(order)
        step = client.offer(Offer(50, 100))
        gaps = [later - earlier for earlier, later in pairwise(sorted(arrivals))]
        assert (step.failed, stdev(gaps) > fmean(gaps) / 2, max(step.latencies) > 1) == (0, True, True)

        client.threads = ThreadPoolExecutor(1)
        client.threads.submit(time.sleep, 1.0)
        late = client.offer(Offer(1000, 20))
        server.shutdown()
    assert (min(late.latencies) > 0.5, late.client_bound) == (True, True)


def test_tune_reports_a_capacity_with_its_interval_a_chart_and_a_command(launch, port, tmp_path):
    (tmp_path / "one.json").write_text('{"text": "é"}')
    request = "--request", "post /embed?a=1", "--body", "one.json", "--header", "authorization: hush"
    reports = "--json", "out.json", "--svg", "out.svg", "--markdown", "out.md"
    options = "-n", 2, "--max-latency", "0.3s", "--budget", 12, *request, *reports
    running = launch("tune", *options, *served_on(port), cwd=tmp_path, env={"LOG": str(tmp_path / "log")})
    running.expect(r"^cpulaunch: 2 x 1: at \S+ requests/s, p\d+ ")
    assert running.finish() == 0, running.text
    document = json.loads((tmp_path / "out.json").read_text())
    assert (0 < document["capacity"] < 220, document["max_latency"]) == (True, 300)
    assert running.expect(r"capacity (?:of|\(requests/s\))", 2)
    assert running.expect("^warning: every request had the same body, so a cache in the server would inflate")
    assert running.text.splitlines()[-1].startswith("cpulaunch --ninstances 2 --listen")
    chart = ElementTree.parse(tmp_path / "out.svg")
    assert ("limit 300 ms" in chart.getroot().itertext(), bool(chart.findall(".//{*}circle"))) == (True, True)
    assert [path.name for path in tmp_path.glob("out.*") if "hush" in path.read_text()] == []
    lines, headers, bodies, ranks = zip(*map(json.loads, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert (set(lines), set(bodies), set(ranks)) == ({"POST /embed?a=1 HTTP/1.1"}, {'{"text": "é"}'}, {"0", "1"})
    assert (headers[0]["authorization"], headers[0]["content-type"]) == ("hush", "application/json")


@pytest.mark.parametrize(
    ("path", "fault", "cause"), [("/missing", [], "status 404"), ("/", ["drop"], "requests failed")]
)
def test_a_failed_request_is_never_speed(port, path, fault, cause):
    result = run("bench", "--request", f"GET {path}", *served_on(port, 0.001, *fault))
    assert (result.returncode, cause in result.stderr, result.stdout) == (125, True, "")


def test_a_server_that_is_too_slow_even_when_idle_gets_no_command(bench, port):
    options = "-n", 2, "--request", "GET /", "--max-latency", 5, "--budget", 3, "--svg", "/dev/null"
    document, shown = bench(*options, *served_on(port), verb="tune", status=1)
    assert (document["explored"][0]["capacity"], document["launch_command"]) == (0, None)
    assert "over the limit" in shown


def test_a_rate_needs_a_request_and_a_limit():
    assert_refused(run("tune", "--rate", 5, "--request", "GET /", "true"), "--max-latency")


def test_an_arm_with_no_capacity_has_no_speed(bench, port, tmp_path):
    options = (
        "--request",
        "GET /",
        "--max-latency",
        150,
        "--peer",
        f"now={SERVER} {port} 0.2",
        "--svg",
        tmp_path / "out.svg",
    )
    document, shown = bench(*ONCE, *options, *served_on(port), timeout=3 * PATIENCE)
    assert [(arm["name"], arm["ratio"]["value"]) for arm in document["arms"]] == [("pinned", 1), ("now", None)]
    assert re.search(r"^now +0 +- +- ", shown, re.MULTILINE)


def test_a_slower_server_is_measured_at_the_baselines_percentile_and_fails(bench, port, tmp_path):
    options = (
        "--rounds",
        1,
        "--timeout",
        16,
        "--arms",
        "pinned",
        "--request",
        "GET /",
        "--baseline",
        tmp_path / "out.json",
    )
    first, _ = bench(*options, *served_on(port, 0.02))
    second, shown = bench(*options, "--timeout", 60, *served_on(port, 0.08), status=1, timeout=3 * PATIENCE)
    assert len({document["arms"][0]["samples"][0]["percentile"] for document in (first, second)}) == 1, shown


def test_a_peer_runs_once_as_it_is_and_each_workers_own_port_gets_requests(bench, port, tmp_path):
    peer = f"now=echo ${{port}}$OMP_NUM_THREADS-$(nproc) >>runs; LOG=theirs {SERVER} {port} 0.02"
    options = "-n", 2, "--base-port", port, "--env", "LOG=ours", "--request", "GET /", "--peer", peer
    document, _ = bench(*ONCE, *options, *SERVER.split(), 0, 0.02, cwd=tmp_path, timeout=3 * PATIENCE)
    assert [(arm["name"], arm["samples"][0]["latency"] >= 20) for arm in document["arms"]] == [
        ("now", True),
        ("pinned", True),
    ]
    assert (tmp_path / "runs").read_text() == "-2\n"
    assert {json.loads(line)[3] for line in (tmp_path / "ours").read_text().splitlines()} == {"0", "1"}
    assert (tmp_path / "theirs").read_text()


def test_a_port_is_never_guessed():
    code = "import socket, time; ports = [socket.create_server(('127.0.0.1', 0)) for _ in 'ab']; time.sleep(600)"
    result = run("bench", "--ready-after", 1, "--request", "GET /", sys.executable, "-c", code)
    assert (result.returncode, "--listen" in result.stderr) == (125, True)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["--request", "GET http://localhost/"], "no host"),
        (["--request", "/embed"], "method"),
        (["--request", "GET /a b"], "%20"),
        (["--request", "GET /", "--header", "A: b\r\nC: d"], "one header"),
        (["--request", "GET /", "--body", "/no/such"], "cannot read"),
        (["--request", "GET /", "--body", "/dev/zero"], "past the limit"),
        (["--request", "GET /", "--client", "true"], "conflicts"),
        (["--request", "GET /", "--max-latency", "soon"], "200ms"),
        (["--request", "GET /", "--max-latency", "0ms"], "above 0"),
        (["--body", __file__], "--request"),
        (["--bodies", __file__], "--request"),
        (["--request", "GET /", "--body", __file__, "--bodies", __file__], "conflicts"),
        (["--max-latency", "200ms"], "nothing to limit"),
        (["--peer", "pinned=true"], "already"),
        (["--peer", "gunicorn --workers=4"], "now="),
        (["--peer", "now=serve {port}"], "--listen"),
    ],
)
def test_bad_input_is_refused_before_any_trial(arguments, fragment):
    assert_refused(run("bench", *arguments, "--", "true"), fragment)


@pytest.mark.peers
@pytest.mark.parametrize("client", ["hey -n 40 -c 2", "ab -n 40 -c 2", "wrk -t1 -c2 -d1"])
@pytest.mark.parametrize(("fault", "status"), [([], 0), (["drop"], 125)])
def test_real_load_generators_do_not_pass_dropped_connections(port, client, fault, status):
    require(client.split()[0])
    options = "--arms", "pinned", "--rounds", 1, "--warmup", 0, "--client", f"{client} http://127.0.0.1:{{port}}/"
    result = run("bench", *options, *served_on(port, 0.001, *fault))
    assert (result.returncode, "failed requests" in result.stderr) == (status, bool(fault)), result.stderr
