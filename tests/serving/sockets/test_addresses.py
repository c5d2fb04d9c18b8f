"""Unix sockets and private ports, as far as they need no other program."""

import socket
import sys

import pytest

from cpulaunch.serving.readiness import grpc_check
from tests.support.load import Load
from tests.support.running import WORKER, assert_refused, free_ports, run

SERVER = """
import http.server, json, os, socketserver, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps({"pid": os.getpid()}).encode())
os.unlink(sys.argv[1])
socketserver.UnixStreamServer(sys.argv[1], Handler).serve_forever()
"""


def test_a_stale_socket_is_replaced_shared_and_removed(launch, tmp_path):
    with socket.socket(socket.AF_UNIX) as earlier:
        earlier.bind(str(tmp_path / "app.sock"))
    running = launch("-n", 2, "--listen", "unix:app.sock", sys.executable, "-c", SERVER, "app.sock", cwd=tmp_path)
    running.expect("all 2 workers serve on unix:app.sock")
    with Load(tmp_path / "app.sock") as load:
        load.wait_for_workers(2)
    running.signal(15)
    assert (running.finish(), load.lost, load.refused, list(tmp_path.iterdir())) == (143, 0, 0, [])


def test_a_live_socket_and_another_kind_of_file_are_refused_and_left(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with socket.socket(socket.AF_UNIX) as live:
        live.bind(str(tmp_path / "live"))
        live.listen()
        for name, cause in ("live", "another server"), ("notes", "not a socket"), ("x" * 200, "too long"):
            assert_refused(run("--listen", f"unix:{tmp_path / name}", *WORKER, "report"), cause)
    assert ((tmp_path / "notes").read_text(), (tmp_path / "live").is_socket()) == ("mine", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--listen", "127.0.0.1:0", "--env", "PORT={port}"), "apt install haproxy"),
        (("--listen", "127.0.0.1:0", "--protocol", "tcp"), "--protocol tcp needs haproxy"),
        (("--listen", "unix:a", "--balance", "clients"), "one TCP port"),
        (("--listen", "unix:"), "names no socket"),
        (("--worker-metrics", "/metrics"), "add --metrics"),
    ],
)
def test_refusals(options, cause):
    assert_refused(run(*options, *WORKER, "report", env={"PATH": "/nowhere"}), cause)


def test_a_grpc_answer_counts_only_once_it_is_whole():
    answer = bytes.fromhex("000000040000000000" + "000007000000000001" + "00000000020801" + "000000010500000001")
    assert [grpc_check.read(answer[:end]) for end in range(len(answer))] == [None] * len(answer)
    assert grpc_check.read(answer) == (True, "SERVING")


def test_os_remove_is_still_what_programs_take_it_for(tmp_path):
    code = """
import os, pathlib, pickle, shutil, socket, sys
class Keeper:
    delete = os.remove
for delete in Keeper().delete, pickle.loads(pickle.dumps(os.unlink)), pathlib.Path.unlink:
    (file := pathlib.Path(sys.argv[1], "file")).touch()
    delete(file)
    assert not file.exists()
shutil.rmtree(sys.argv[1])"""
    assert (run("--supervise", sys.executable, "-c", code, tmp_path).returncode, tmp_path.exists()) == (0, False)


def test_a_worker_that_calls_its_own_port_reaches_itself(launch):
    code = """
import http.server, os, sys, threading, time, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % os.getpid())
threading.Thread(target=http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever).start()
answers = {int(urllib.request.urlopen(f"http://localhost:{sys.argv[1]}").read()) for _ in range(20)}
os.write(1, b"reached itself: %a\\n" % (answers == {os.getpid()}))"""
    port = free_ports()
    running = launch("-n", 3, "--listen", f"127.0.0.1:{port}", "--balance", "clients", sys.executable, "-c", code, port)
    assert running.expect(r"reached itself: (\w+)", 3) == ["True"] * 3
