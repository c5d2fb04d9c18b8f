"""One port for several workers, with no capability. The peers tier has the third-party servers."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from cpulaunch.hook import protocol
from cpulaunch.linux import reuseport
from tests.support.load import Load, answering_pids, exchange, get
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, alive, free_ports, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cpus")]

PREAMBLE = (
    "import contextlib, os, socket, socketserver, subprocess, sys, threading\nfrom tests.support.http_server import *\n"
)


@pytest.fixture
def port():
    return free_ports(4)


@pytest.fixture
def start(launch, port, tmp_path):
    """Launch a script, which has `port`, the test's `folder` and all of http_server.py."""

    def started(code, *options, python=(), count=2):
        source = f"import sys; sys.path.append({str(ROOT)!r})\n{PREAMBLE}port, folder = {port}, {str(tmp_path)!r}\n"
        (tmp_path / "serve.py").write_text(source + code)
        return launch("-n", count, *options, "--", sys.executable, *python, tmp_path / "serve.py", before=UNPRIVILEGED)

    return started


def own_ports(running, count):
    return sorted(int(port) for port in running.expect(r"on port (\d+)$", count))


def is_refused(port):
    try:
        socket.create_connection(("127.0.0.1", port), PATIENCE).close()
    except ConnectionRefusedError:
        return True
    return False


def test_the_launcher_under_test_has_no_capability(start):
    running = start("serve(bound(port))")
    running.expect("all 2 workers serve")
    with open(f"/proc/{running.pid}/status") as status:
        assert re.search(r"CapEff:\s*0+$", status.read(), re.MULTILINE)


@pytest.mark.parametrize("positions", [{0}, {3}, {1, 4}, {0, 1, 2, 3, 4}, {0, 2, 3}])
def test_the_kernel_runs_the_steering_program_evenly_over_the_chosen_sockets(port, positions):
    group = [socket.create_server(("127.0.0.1", port), reuse_port=True, backlog=512) for _ in range(5)]
    reuseport.attach(group[0], reuseport.among(positions))
    for _ in range(100 * len(positions)):
        socket.create_connection(("127.0.0.1", port)).close()
    with socket.socket() as client:
        client.bind(("127.0.0.1", 0))
        reuseport.attach(group[0], reuseport.except_for(client, 2, reuseport.among(positions)))
        client.connect(("127.0.0.1", port))
        own_address = client.getsockname()
    reached = Counter()
    for position, member in enumerate(group):
        with member, pytest.raises(BlockingIOError):
            member.setblocking(False)
            while True:
                connection, peer = member.accept()
                connection.close()
                reached[position, peer == own_address] += 1
    assert reached.pop((2, True)) >= 1
    assert {position for position, _ in reached} == positions
    assert all(50 < count < 150 for count in reached.values())


@pytest.mark.parametrize(
    "code",
    [
        "serve(bound(port))",
        "threading.Thread(target=lambda: serve(bound(port))).start()",
        "socketserver.TCPServer(('127.0.0.1', port), Who).serve_forever()",
        "os.execv(sys.executable, [sys.executable, sys.modules[Who.__module__].__file__, str(port)])",
    ],
    ids=["plainly", "in a thread", "an HTTP handler on a TCPServer", "after an exec"],
)
def test_workers_share_the_port_of_an_http_server(start, port, code):
    running = start(code)
    running.expect(f"listening on 127.0.0.1:{port}")
    running.expect(f"all 2 workers serve on 127.0.0.1:{port}")
    assert len(answering_pids(port, 2)) == 2


LOCKS = {
    "exits at once": "try:\n lock = LOCK\nexcept OSError:\n print('follower'); sys.exit(0)",
    "exits later": "try:\n lock = LOCK\nexcept OSError:\n lock = print('follower')\nlock or sys.exit(0)",
}


@pytest.mark.parametrize("code", LOCKS.values(), ids=LOCKS)
def test_workers_that_use_a_port_as_a_lock_elect_one_leader(start, code):
    code = code.replace("LOCK", "socketserver.TCPServer(('127.0.0.1', port), None)")
    running = start(f"{code}\nprint('leader'); load(folder)", python=["-u"], count=3)
    assert sorted(running.expect("leader|follower", 3)) == ["follower", "follower", "leader"]


def test_each_workers_private_helper_gets_a_port_of_its_own(start, port):
    code = """
for one in range(port, port + 4):
    subprocess.run([sys.executable, sys.modules[Who.__module__].__file__, str(one)], stderr=subprocess.DEVNULL)"""
    assert own_ports(start(code), 2) == [port, port + 1]
    assert len({json.loads(get(port))["rank"] for _ in range(20)}) == 1


SEARCHES = {
    "a probe": """
def is_free(one):
    with socket.socket() as probe, contextlib.suppress(OSError):
        return not probe.bind(("127.0.0.1", one))
serve(bound(next(filter(is_free, range(port, port + 4)))))""",
    "by rank": "serve(bound(port + rank()))",
}


@pytest.mark.parametrize("code", SEARCHES.values(), ids=SEARCHES)
def test_a_program_that_finds_its_own_port_keeps_it_through_a_restart(start, port, tmp_path, code):
    (tmp_path / "0").touch()
    running = start(f"load(folder)\n{code}", "--restart", "on-failure")
    first = int(running.expect(rf"pid (\d+), on port {port}")[0])
    (tmp_path / "1").touch()
    assert own_ports(running, 2) == [port, port + 1]
    os.kill(first, signal.SIGKILL)
    assert own_ports(running, 3) == [port, port, port + 1]
    assert [json.loads(get(port + rank))["rank"] for rank in (0, 1)] == [0, 1]
    assert "listening on" not in running.text
    running.expect(f"warning: the workers have different ports.*--listen 127.0.0.1:{port}")


def test_port_0_and_base_port_give_each_worker_its_own(start, port):
    assert len(set(own_ports(start("serve(bound(0))"), 2))) == 2
    assert own_ports(start("serve(bound(int(os.environ['PORT'])))", "--base-port", port), 2) == [port, port + 1]


@pytest.mark.parametrize("options", [[], ["--supervise"]])
def test_a_single_worker_has_its_own_plain_socket_and_no_empty_connection(start, port, options):
    code = """
server = bound(port)
print("reuseport", server.socket.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT), flush=True)
server.handle_request()
server.server_close()
bound(port).server_close()
socket.create_server(("127.0.0.1", port)).close()
bound(port).server_close()
print("closed", flush=True)
load(folder)"""
    running = start(code, *options, count=1)
    running.expect("reuseport 0")
    assert json.loads(get(port))["rank"] == 0
    running.expect("closed")
    until(lambda: is_refused(port))


def test_a_port_that_a_worker_has_closed_is_free_at_once_for_another_program(start, port):
    native = f"import socket; socket.create_server(('127.0.0.1', {port})); print('bound again')"
    code = f"bound(port).server_close(); os.execv(sys.executable, [sys.executable, '-ISc', {native!r}])"
    running = start(code, "--supervise", count=1)
    assert (running.finish(), "bound again" in running.text) == (0, True)


def test_an_ipv4_server_on_an_ipv6_socket_sees_its_clients_real_address(start, port):
    code = "Who.do_GET = lambda self: print('from', self.client_address[0], flush=True)\nserve(bound(port))"
    running = start(code, "--listen", f"[::1]:{port}", count=1)
    running.expect("the worker serves")
    with socket.create_connection(("::1", port), PATIENCE) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert running.expect(r"^from (.*)\n") == ["::1"]


def test_with_no_flag_the_first_to_bind_gets_no_connection_until_it_accepts(start, port, tmp_path):
    code = "rank() and load(folder); one = bound(port); print('has bound', flush=True); load(folder); serve(one)"
    running = start(code)
    running.expect("has bound")
    (tmp_path / "1").touch()
    running.expect("listening on")
    assert {json.loads(get(port))["rank"] for _ in range(20)} == {1}


def test_ready_timeout_0_spares_a_server_the_empty_connection(start, port):
    code = "own = socket.socket(fileno=3)\nwhile True:\n print(int(own.accept()[0].recv(9)), flush=True)"
    fragile = start(code, "--listen", f"127.0.0.1:{port}", count=1)
    assert (fragile.finish(), "--ready-timeout 0" in fragile.text) == (1, True)
    running = start(code, "--listen", f"127.0.0.1:{port}", "--ready-timeout", 0, count=1)
    running.expect("the worker serves")
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(b"4242")
        running.expect("^4242")


def test_a_single_supervised_worker_can_be_scaled_onto_its_port(start, port):
    running = start("serve(bound(port))", "--supervise", count=1)
    running.expect("on port")
    assert running.scale(2).returncode == 0
    assert len(answering_pids(port, 2)) == 2


def test_a_port_that_another_program_holds_is_still_an_error(start, port):
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        running = start("serve(bound(port))")
        assert running.finish() == 1
    assert "Address already in use" in running.text


@pytest.mark.parametrize(("python", "options"), [(["-I"], []), ([], ["--no-python-hook"])])
def test_where_the_hook_cannot_help_one_line_names_the_two_options(start, port, python, options):
    running = start("serve(bound(port))", *options, python=python, count=4)
    assert running.finish() == 1
    assert len(re.findall(rf"holds port {port}.*--listen 127.0.0.1:{port}.*--base-port", running.text)) == 1


def test_a_failure_with_no_port_in_sight_says_nothing_of_ports(start):
    running = start("sys.exit(3) if rank() else load(folder)")
    assert (running.finish(), "--base-port" in running.text) == (3, False)


def test_with_listen_any_python_that_binds_the_port_gets_its_socket(start, port):
    code = """
with socket.create_server(("127.0.0.1", port)) as listener:
    while True:
        connection, _ = listener.accept()
        with connection:
            connection.recv(1000)
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
            connection.sendall(b'{"pid": %d}' % os.getpid())"""
    running = start(code, "--listen", f"127.0.0.1:{port}")
    running.expect("all 2 workers serve")
    assert len(answering_pids(port, 2)) == 2


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.parametrize("code", ["load(folder); serve(bound(port))", "one = bound(port); load(folder); serve(one)"])
def test_at_the_first_start_only_workers_that_serve_get_connections(start, port, tmp_path, code, slow):
    running = start(code, "--listen", f"127.0.0.1:{port}", "--ready-timeout", 0.1)
    running.expect("listening on")
    with Load(port, clients=8) as load:  # These clients come while both are loading.
        (tmp_path / str(1 - slow)).touch()
        load.wait_for_answers(200)
    assert (len(load.served), load.lost, load.refused) == (1, 0, 0)
    running.expect(f"worker {slow} is not ready .* accepts no connection .*--ready-timeout")
    assert "all 2" not in running.text
    (tmp_path / str(slow)).touch()
    running.expect("all 2 workers serve")
    assert len(answering_pids(port, 2)) == 2


def test_a_worker_that_listens_elsewhere_is_named_with_that_port_and_left_to_load(start, port, tmp_path):
    code = "threading.Thread(target=serve, args=[bound(port + 1)]).start(); load(folder); serve(bound(port))"
    running = start(code, "--ready-timeout", 0.5, "--listen", f"127.0.0.1:{port}", count=1)
    running.expect(f"it listens on 127.0.0.1:{port + 1}")
    (tmp_path / "0").touch()
    assert json.loads(get(port))["rank"] == 0


def test_what_waits_for_a_crashed_worker_reaches_its_successor(start, port):
    running = start("serve(bound(port))", "--restart", "on-failure")
    running.expect("all 2 workers serve")
    first = answering_pids(port, 2)
    for pid in first:
        psutil.Process(pid).suspend()
    waiting = [socket.create_connection(("127.0.0.1", port), PATIENCE) for _ in range(8)]
    for pid in first:
        os.kill(pid, signal.SIGKILL)
    for connection in waiting:
        with connection:
            assert json.loads(exchange(connection, "/"))["pid"] not in first


def test_a_worker_that_closes_its_server_and_lives_on_gets_no_connections(start, port, tmp_path):
    code = """
server = bound(port)
threading.Thread(target=serve, args=[server]).start()
load(folder)
server.shutdown(); server.server_close(); print("closed", flush=True)
threading.Event().wait()"""
    running = start(code)
    running.expect("all 2 workers serve")

    def listening():
        return sum(one.status == psutil.CONN_LISTEN for one in psutil.Process(running.pid).net_connections())

    before = listening()
    (tmp_path / "1").touch()
    until(lambda: listening() < before)
    assert {json.loads(get(port))["rank"] for _ in range(20)} == {0}
    (tmp_path / "0").touch()
    until(lambda: not listening())
    assert is_refused(port)


@pytest.mark.parametrize("listen", [False, True], ids=["no flag", "--listen"])
def test_a_stop_loses_no_request_even_from_a_long_queue(start, port, listen):
    options = ["--listen", f"127.0.0.1:{port}"] if listen else []
    running = start("serve(bound(port))", *options)
    running.expect("all 2 workers serve")
    with Load(port, "/0.1", clients=16) as load:
        load.wait_for_workers(2)
        running.signal(signal.SIGTERM)
        running.finish()
    assert load.lost == 0
    assert not any(map(alive, load.served))


def test_where_steering_is_refused_a_warning_says_what_that_costs(launch, port):
    code = """
from cpulaunch.hook import protocol
from cpulaunch.linux import reuseport
reuseport._SO_ATTACH_REUSEPORT_CBPF = 9999
from cpulaunch.__main__ import main
main()"""
    server = sys.executable, ROOT / "tests" / "support" / "http_server.py", port
    running = launch("-c", code, "-n", 2, *server, program=sys.executable)
    assert len(answering_pids(port, 2)) == 2
    running.expect("all 2 workers serve")
    assert running.text.count("warning: cannot steer") == 1


def test_only_a_worker_can_borrow_a_socket(start, port):
    running = start("serve(bound(port))")
    running.expect("all 2 workers serve")
    env = psutil.Process(running.pid).children()[-1].environ()
    env[protocol.VARIABLE] = protocol.settings_in(env).replace(secret="guess").encode()
    server = [sys.executable, ROOT / "tests" / "support" / "http_server.py", str(port)]
    assert "in use" in subprocess.run(server, env=env, capture_output=True, text=True, timeout=PATIENCE).stderr
