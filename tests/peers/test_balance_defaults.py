"""`--balance requests` trusts no client that the bare server would not, and outlasts a hung HAProxy."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.running import CPULAUNCH, PATIENCE, UNPRIVILEGED, free_ports, until

pytestmark = pytest.mark.peers

SERVERS = Path(__file__).with_name("servers")
MACHINE, STRANGER, BALANCER, CLAIMED, LOCAL = "192.0.2.1", "192.0.2.7", "192.0.2.8", "198.51.100.1", "127.0.0.1"
ADDRESSES = "".join(f"ip address add {host} dev lo && " for host in (MACHINE, STRANGER, BALANCER))
OWN_NETWORK = "unshare", "--map-root-user", "--net", "sh", "-c", f'ip link set lo up && {ADDRESSES} exec "$@"', "sh"
CLIENT = f"""
import http.client, sys
headers = {{"X-Forwarded-For": "{CLAIMED}", "X-Forwarded-Proto": "https", "X-Forwarded-Ssl": "on", "SCRIPT_NAME": "/a"}}
headers |= {{"Cpulaunch-Client": "{LOCAL} 1"}} | {{f"X-{{index}}": "a" * 4000 for index in range(15)}}
for source in sys.argv[1:]:
    connection = http.client.HTTPConnection(source, 8000, source_address=(source, 0))
    connection.request("GET", "/a/b", headers=headers)
    print(connection.getresponse().read().decode().strip())
"""
UVICORN, GUNICORN = "uvicorn --lifespan off who_asks:asgi", "gunicorn who_asks:app"
TRUST = f"--forwarded-allow-ips {BALANCER}"


def inside(running, *command):
    enter = "nsenter", "--target", str(running.pid), "--user", "--net", "--preserve-credentials"
    return subprocess.run([*enter, *command], stdout=subprocess.PIPE, text=True, timeout=PATIENCE, check=True).stdout


def seen_as(running, *sources):
    return [json.loads(line) for line in inside(running, sys.executable, "-c", CLIENT, *sources).splitlines()]


@pytest.fixture
def serve(launch):
    def start(command):
        options = "-n", 1, "--listen", ":8000", "--balance", "requests"
        running = launch(*options, *command.split(), before=(*OWN_NETWORK, *UNPRIVILEGED), cwd=SERVERS)
        running.expect("serves on")
        return running

    return start


@pytest.mark.parametrize(
    ("command", "balancer", "local"),
    [
        ("-- python who_asks.py", [BALANCER, "http"], [LOCAL, "http"]),
        ("--preload -- python who_asks.py gevent", [BALANCER, "http"], [LOCAL, "http"]),
        (f"-- {GUNICORN}", [BALANCER, "http"], [LOCAL, "https/a"]),
        (f"-- {GUNICORN} {TRUST}", [BALANCER, "https/a"], [LOCAL, "http"]),
        (f"-- {UVICORN} --loop uvloop", [BALANCER, "http"], [CLAIMED, "https"]),
        (
            "-- gunicorn -k asgi --asgi-loop uvloop --asgi-lifespan off who_asks:asgi",
            [BALANCER, "http"],
            [LOCAL, "https"],
        ),
        ("-- python who_asks.py aiohttp", [BALANCER, "http"], [LOCAL, "http"]),
        (f"-- {UVICORN} --loop asyncio {TRUST}", [CLAIMED, "https"], [LOCAL, "http"]),
    ],
)
def test_a_server_sees_each_client_and_believes_its_headers_as_it_would_alone(serve, command, balancer, local):
    assert seen_as(serve(command), STRANGER, BALANCER, LOCAL) == [[STRANGER, "http"], balancer, local]


def test_proxy_fix_counts_only_the_users_own_proxies(serve):
    assert seen_as(serve("-- gunicorn who_asks:proxied"), BALANCER) == [[CLAIMED, "https"]]


def test_without_the_hook_no_client_looks_local_even_when_the_machine_loses_its_address(serve):
    running = serve(f"--no-python-hook -- {GUNICORN}")
    assert seen_as(running, STRANGER, LOCAL) == [[MACHINE, "http"]] * 2
    inside(running, "ip", "address", "delete", f"{MACHINE}/32", "dev", "lo")
    until(lambda: STRANGER in inside(running, sys.executable, "-c", CLIENT, BALANCER))


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection(LOCAL, port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()


def balanced(launch, **details):
    port = free_ports(2)
    options = "-n", 1, "--listen", f"{LOCAL}:{port}", "--metrics", f"{LOCAL}:{port + 1}", "--balance", "requests"
    running = launch(*details.pop("first", ()), *options, "--", *GUNICORN.split(), cwd=SERVERS, **details)
    running.expect("serves on")
    get(port, "/")
    return running, port


def suspend_haproxy(running):
    (haproxy,) = (child for child in psutil.Process(running.pid).children() if child.name() == "haproxy")
    haproxy.suspend()


def test_while_haproxy_hangs_the_launcher_answers_and_then_replaces_it(launch):
    running, port = balanced(launch)
    suspend_haproxy(running)
    get(port + 1, "/metrics")
    get(port + 1, "/ready")
    assert running.status().returncode == 0
    assert "does not answer" not in running.so_far()
    assert LOCAL in get(port, "/")
    running.expect("HAProxy does not answer")


def test_a_stop_does_not_wait_for_an_haproxy_that_hangs(launch):
    running, _ = balanced(launch)
    suspend_haproxy(running)
    began = time.monotonic()
    running.signal(signal.SIGTERM)
    assert (running.finish(), time.monotonic() - began < 6) in ((0, True), (143, True))


def test_a_post_that_calls_itself_a_websocket_takes_a_place(launch):
    running, port = balanced(launch)
    psutil.Process(json.loads(running.status("--json").stdout)["workers"][0]["pid"]).children()[0].suspend()
    with socket.create_connection((LOCAL, port)) as client:
        upgrade = b"Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        client.sendall(b"POST / HTTP/1.1\r\nHost: a\r\n" + upgrade + b"\r\n")
        until(lambda: "cpulaunch_active_requests 1" in get(port + 1, "/metrics"))


def test_it_runs_on_a_python_without_memfd_create_and_with_no_folder_to_write_in(launch):
    code = f"import os, runpy; vars(os).pop('memfd_create', 0); runpy.run_path({CPULAUNCH!r}, run_name='__main__')"
    balanced(launch, program=sys.executable, first=("-c", code), env={"TMPDIR": "/proc"})
