"""The time limits of the server behind `--metrics`."""

import socket
import time

import pytest

from cpulaunch.linux.loop import Loop
from cpulaunch.serving.metrics import server
from tests.support.running import PATIENCE


@pytest.fixture
def connected(monkeypatch):
    """Yield a loop, a client whose time is short, and the replies that its server has yet to make."""
    monkeypatch.setattr(server, "_CLIENT_PATIENCE", 0.1)
    loop, replies = Loop(), []
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.create_connection(listening.getsockname(), PATIENCE) as client,
    ):
        server.PageServer(listening, loop, lambda _, reply: replies.append(reply))
        yield loop, client, replies


def run_for(loop, seconds):
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        loop.wait(left)


def test_a_page_that_is_slow_to_make_still_reaches_its_client(connected):
    loop, client, replies = connected
    client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    loop.wait(PATIENCE)
    loop.wait(PATIENCE)
    run_for(loop, 0.2)
    replies[0]("200 OK", b"late")
    loop.wait(PATIENCE)
    assert client.recv(1024).endswith(b"\r\n\r\nlate")


def test_a_client_that_sends_nothing_is_dropped(connected):
    loop, client, _ = connected
    loop.wait(PATIENCE)
    run_for(loop, 0.2)
    assert client.recv(1) == b""
