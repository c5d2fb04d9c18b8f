"""Bytes passed through, clients that keep their worker, sockets from systemd, and one scrape."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys

import pytest

from tests.support.load import Load, exchange, get
from tests.support.running import CPULAUNCH, PATIENCE, ROOT, UNPRIVILEGED, free_ports, require, until

pytestmark = pytest.mark.peers

MODEL = sys.executable, ROOT / "tests" / "support" / "model.py"
COUNTING = """
import os, sys, prometheus_client as prometheus
from http.server import BaseHTTPRequestHandler, HTTPServer
requests = prometheus.Counter("requests", "Requests.", ["worker"]).labels('a "b", c')
seconds = prometheus.Histogram("request_seconds", "Their time.")
prometheus.start_http_server(int(sys.argv[2]), "127.0.0.1")
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = prometheus.generate_latest() if self.path == "/metrics" else b'{"pid": %d}' % os.getpid()
        if self.path == "/":
            requests.inc(), seconds.observe(0.1)
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + page)
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").write_text("one")
    return {"MODEL": str(tmp_path / "model")}


def ranks_by_client(running, port, hosts):
    ranks = {worker["pid"]: worker["rank"] for worker in json.loads(running.status("--json").stdout)["workers"]}

    def rank(host):
        with socket.create_connection(("::1" if ":" in host else "127.0.0.1", port), PATIENCE, (host, 0)) as connection:
            return ranks[json.loads(exchange(connection, "/"))["pid"]]

    return {host: {rank(host) for _ in range(5)} for host in hosts}


@pytest.mark.parametrize("front", ["the kernel", "HAProxy", "HAProxy, tcp"])
def test_a_client_keeps_its_worker_through_a_reload(launch, model, front):
    port, hosts = free_ports(), [f"127.0.0.{number}" for number in range(1, 25)]
    options = () if front == "the kernel" else ("--listen", f"127.0.0.1:{port}")
    options += ("--protocol", "tcp") if "tcp" in front else ()
    command = *MODEL, "{port}" if options else port
    running = launch("-n", 3, "--balance", "clients", *options, *command, env=model, before=UNPRIVILEGED)
    running.expect("all 3 workers serve")
    before = ranks_by_client(running, port, hosts)
    assert {frozenset(ranks) for ranks in before.values()} == {frozenset({rank}) for rank in range(3)}
    assert (running.reload().returncode, ranks_by_client(running, port, hosts)) == (0, before)


def test_tcp_passes_tls_through(launch, tmp_path):
    files = "-keyout", tmp_path / "key", "-out", tmp_path / "certificate"
    request = "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"
    subprocess.run([require("openssl"), *request, *files], check=True, capture_output=True)
    port, secrets = free_ports(), ("--ssl-keyfile", files[1], "--ssl-certfile", files[3])
    server = "uvicorn", "--lifespan", "off", *secrets, "--port", "{port}", "tests.support.apps:asgi"
    running = launch("-n", 2, "--listen", f"127.0.0.1:{port}", "--protocol", "tcp", *server, cwd=ROOT)
    running.expect("listening on")
    context, pids = ssl.create_default_context(cafile=files[3]), set()

    def both_have_answered():
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as secure:
            pids.add(json.loads(exchange(secure, "/"))["pid"])
        return len(pids) == 2

    until(both_have_answered)


@pytest.mark.parametrize("kind", ["tcp", "unix", "private ports"])
def test_a_socket_from_systemd_is_the_address(launch, model, tmp_path, kind):
    port = tmp_path / "app.sock" if kind == "unix" else free_ports()
    server = "uvicorn", "--log-level", "warning", "--lifespan", "off", "tests.support.model:asgi"
    server += ("--port", "{port}") if kind == "private ports" else ()
    activate = "--listen", port if kind == "unix" else f"127.0.0.1:{port}", "--setenv", f"MODEL={model['MODEL']}"
    running = launch(*activate, CPULAUNCH, "-n", 2, *server, program=require("systemd-socket-activate"), cwd=ROOT)
    running.expect("Listening on")
    with Load(port) as load:
        running.expect("all 2 workers serve")
        assert running.reload().returncode == 0
        load.wait_for_workers(3)
    assert (load.lost, load.refused) == (0, 0)
    running.signal(signal.SIGTERM)
    running.finish()
    assert kind != "unix" or port.is_socket()


def totals(page):
    found = re.findall(r'^requests_total\{worker="(\d)",exported_worker="a \\"b\\", c"\} (\S+)$', page, re.MULTILINE)
    return {int(rank): float(count) for rank, count in found}


@pytest.mark.parametrize("listen", [False, True])
def test_one_scrape_has_every_worker_and_a_stopped_one_costs_only_its_own(launch, listen):
    port = free_ports(3)
    options = "--metrics", f"127.0.0.1:{port + 2}", "--worker-metrics", "/metrics"
    options += ("--listen", f"127.0.0.1:{port}") if listen else ()
    command = sys.executable, "-c", COUNTING, "{port}" if listen else port, port + 1
    running = launch("-n", 3, *options, *command, before=UNPRIVILEGED)
    running.expect("all 3 workers serve")
    for _ in range(60):
        get(port)
    for scraped in port + 1, port + 2:
        page = get(scraped, "/metrics").decode()
        check = subprocess.run([require("promtool"), "check", "metrics"], input=page, text=True, capture_output=True)
        assert check.returncode == 0, check.stdout + check.stderr
        counts = totals(page)
        assert (sorted(counts), sum(counts.values())) == ([0, 1, 2], 60)
    stopped = json.loads(running.status("--json").stdout)["workers"][1]["pid"]
    subprocess.run(["kill", "-STOP", str(stopped)], check=True)
    page = get(port + 1 + listen, "/metrics").decode()
    assert (totals(page), 'cpulaunch_worker_scraped{worker="1"} 0' in page) == ({0: counts[0], 2: counts[2]}, True)


def test_the_metrics_of_gunicorns_children_are_merged_also_once_it_has_replaced_them(launch, tmp_path):
    port = free_ports(2)
    (tmp_path / "app.py").write_text(
        f"import os, prometheus_client\nprometheus_client.start_http_server({port + 1}, '127.0.0.1')\n"
        "os.write(1, b'child %d\\n' % os.getpid())\napp = print"
    )
    command = "gunicorn", "--no-control-socket", "-b", f"127.0.0.1:{port}", "app:app"
    running = launch("-n", 2, "--", *command, cwd=tmp_path)
    os.kill(int(running.expect(r"^child (\d+)", 2)[0]), signal.SIGKILL)
    running.expect("^child", 3)
    assert get(port + 1, "/metrics").count(b"python_info{") == 2
