"""Signals through real wrappers and to real servers."""

import json
import signal
import socket

import pytest

from tests.peers.test_ports import UV_RUN
from tests.support.load import exchange, get
from tests.support.running import PATIENCE, ROOT, free_ports, run_json, until

pytestmark = pytest.mark.peers

SLOW_APP = """
import asyncio
async def app(scope, receive, send):
    print("working", flush=True)
    model = await asyncio.create_subprocess_exec("sleep", "1")
    status = 500 if await model.wait() else 200
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"{}"})
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.parametrize("wrapper", ["", UV_RUN], ids=["uvicorn", "uv run uvicorn"])
def test_a_request_whose_model_is_a_subprocess_is_answered_through_a_stop(launch, tmp_path, wrapper, number):
    (tmp_path / "slow.py").write_text(SLOW_APP)
    port = free_ports()
    command = *wrapper.split(), "uvicorn", "--lifespan", "off", "--port", port, "slow:app"
    running = launch("--supervise", *command, cwd=tmp_path)
    running.expect("Uvicorn running")
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        running.expect("working")
        running.signal(number)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200 ")
    running.finish()
    assert "killing" not in running.text


def test_gunicorn_reloads_on_hup_and_goes_on(launch):
    port = free_ports()
    command = "gunicorn", "--bind", f"127.0.0.1:{port}", "tests.support.apps:wsgi"
    running = launch("--supervise", "--grace", 0, *command, cwd=ROOT)
    first = json.loads(get(port))["pid"]
    running.signal(signal.SIGHUP)
    until(lambda: json.loads(get(port))["pid"] != first)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        assert exchange(connection, "/")
    assert running.status("--wait", 10).returncode == 0


def test_ps_counts_uvicorns_workers_and_not_its_helper(launch):
    options = "--workers", 2, "--lifespan", "off", "--port", free_ports()
    running = launch(*options, "tests.support.apps:asgi", program="uvicorn", cwd=ROOT)
    workers = {int(pid) for pid in running.expect(r"Started server process \[(\d+)\]", 2)}
    listed = {worker["pid"] for worker in run_json("ps", "--json", running.pid)["workers"]}
    assert listed == {running.pid, *workers}
