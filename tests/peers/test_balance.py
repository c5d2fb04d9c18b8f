"""`--balance requests` with real HAProxy, uvicorn and gunicorn, and no capability."""

import contextlib
import hashlib
import http.client
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.peers.test_ports import GRANIAN, HERE
from tests.support.load import Load, answering_pids
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, Launch, alive, free_ports, run, run_json, until

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]

SERVERS = {
    "uvicorn": "uvicorn --log-level warning --lifespan off tests.support.web_app:asgi",
    "gunicorn": "gunicorn --log-level warning --timeout 0 --graceful-timeout 1 tests.support.web_app:wsgi",
}
both_servers = pytest.mark.parametrize("server", SERVERS)


class Balanced(Launch):
    def __init__(self, folder, *options, server="uvicorn", workers=2, before=()):
        self.folder, self.port = folder, free_ports(2)
        (folder / "log").touch()
        ports = "--listen", f"127.0.0.1:{self.port}", "--metrics", f"127.0.0.1:{self.port + 1}"
        arguments = "-n", workers, *ports, "--balance", "requests", *options, "--", *SERVERS[server].split()
        env = {"FOLDER": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        super().__init__(arguments, env=env, before=(*before, *UNPRIVILEGED), cwd=ROOT)
        self.pool = ThreadPoolExecutor(80)
        self.expect("serves? on")

    def connect(self, **details):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE, **details))

    def ask(self, path="/", method="GET", body=None, **details):
        with self.connect(**details) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read()

    def later(self, *arguments):
        return self.pool.submit(self.ask, *arguments)

    def log(self, path):
        """List the workers that a path has reached."""
        lines = (line.split() for line in (self.folder / "log").read_text().splitlines())
        return [int(pid) for pid, _, asked in lines if asked == path]

    def metric(self, name):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port + 1, timeout=PATIENCE)) as connection:
            connection.request("GET", "/metrics")
            return int(re.search(rf"^cpulaunch_{name} (\d+)$", connection.getresponse().read().decode(), re.M)[1])

    def wait_for_restarts(self, count):
        self.expect("restarting it", count)
        assert self.status("--wait", PATIENCE - 5).returncode == 0

    def haproxy(self):
        (found,) = until(lambda: [child for child in self.children() if child.name() == "haproxy"])
        return found

    def children(self):
        return [child for child in psutil.Process(self.pid).children() if alive(child.pid)]


@pytest.fixture
def balanced(tmp_path):
    with contextlib.ExitStack() as started:
        yield lambda *options, **details: started.enter_context(
            contextlib.closing(Balanced(tmp_path, *options, **details))
        )


@pytest.mark.parametrize(("server", "concurrency"), [("uvicorn", 1), ("uvicorn", 3), ("gunicorn", 1)])
def test_a_request_waits_only_while_every_place_is_taken_and_gets_the_first_free_one(balanced, server, concurrency):
    running, held = balanced("--concurrency", concurrency, server=server), []
    for index in range(2 * concurrency):
        held.append(running.later(f"/hold/{index}"))
        until(lambda index=index: running.log(f"/hold/{index}"))
    waiting = running.later("/next")
    until(lambda: running.metric("queued_requests") == 1)
    assert (running.metric("active_requests"), running.log("/next")) == (2 * concurrency, [])
    (running.folder / "1").touch()
    assert json.loads(waiting.result()[1])["pid"] == running.log("/hold/1")[0] != running.log("/hold/0")[0]
    assert not held[0].done()


@both_servers
def test_keep_alive_clients_lose_nothing_in_a_scale_and_a_reload_and_reach_the_new_workers(balanced, server):
    running = balanced(server=server)
    haproxy = running.haproxy()
    with running.connect() as idle, Load(running.port, keep_alive=True) as load:
        idle.connect()
        load.wait_for_workers(2)
        assert running.scale(3).returncode == 0
        load.wait_for_workers(3)
        assert (running.reload().returncode, running.scale(2).returncode) == (0, 0)
        load.wait_for_workers(6)
        idle.request("POST", "/")
        assert idle.getresponse().status == 200
    assert (load.lost, load.refused, haproxy.is_running()) == (0, 0, True)


def test_requests_wait_while_the_only_worker_is_replaced(balanced):
    running = balanced("--replace", "stop-first", workers=1)
    with Load(running.port, keep_alive=True) as load:
        load.wait_for_workers(1)
        assert running.reload().returncode == 0
        load.wait_for_workers(2)
    assert (load.lost, load.refused) == (0, 0)


@both_servers
def test_a_stop_answers_all_that_is_queued_and_then_refuses(balanced, server):
    running = balanced("--grace", 60, server=server)
    haproxy = running.haproxy()
    requests = [running.later("/hold/go", "POST") for _ in range(6)]
    until(lambda: running.metric("queued_requests") == 4)
    running.signal(signal.SIGTERM)
    until(lambda: running.metric("ready") == 0)
    (running.folder / "go").touch()
    assert [request.result()[0] for request in requests] == [200] * 6
    assert running.finish() in (0, 143)
    assert not haproxy.is_running()
    with pytest.raises(ConnectionRefusedError):
        running.ask()


def test_a_worker_that_dies_during_a_stop_takes_only_its_own_request_with_it(balanced):
    running = balanced("--grace", 60)
    requests = [running.later("/hold/go", "POST") for _ in range(6)]
    until(lambda: running.metric("queued_requests") == 4 and len(running.log("/hold/go")) == 2)
    running.signal(signal.SIGTERM)
    until(lambda: running.metric("ready") == 0)
    os.kill(running.log("/hold/go")[0], signal.SIGKILL)
    running.expect("was killed")
    (running.folder / "go").touch()
    assert sorted(request.result()[0] for request in requests) == [200] * 5 + [502]


def test_a_stop_while_no_worker_serves_answers_503(balanced):
    running = balanced("--restart", "on-failure", "--restart-delay", 600, workers=1)
    os.kill(running.pids()[0], signal.SIGKILL)
    running.expect("restarting")
    requests = [running.later("/", "POST") for _ in range(4)]
    until(lambda: running.metric("queued_requests") == 4)
    running.signal(signal.SIGTERM)
    assert [request.result()[0] for request in requests] == [503] * 4


def test_waiting_requests_whose_clients_have_left_reach_no_worker(balanced):
    running = balanced(workers=1)
    held = running.later("/hold/go")
    until(lambda: running.log("/hold/go"))
    with contextlib.ExitStack() as impatient:
        for method, body in [("GET", None), ("POST", b"a" * 30_000)] * 5:
            impatient.enter_context(running.connect()).request(method, "/abandoned", body)
        patient = running.later("/next")
        until(lambda: running.metric("queued_requests") == 11)
    until(lambda: running.metric("queued_requests") == 1)
    (running.folder / "go").touch()
    assert (held.result()[0], patient.result()[0], running.log("/abandoned")) == (200, 200, [])


def test_after_a_client_has_left_a_busy_worker_the_next_request_goes_to_the_idle_one(balanced):
    running = balanced(server="gunicorn")
    with running.connect() as impatient:
        impatient.request("POST", "/hold/go")
        (busy,) = until(lambda: running.log("/hold/go"))
    until(lambda: running.metric("active_requests") == 0)
    assert json.loads(running.ask()[1])["pid"] != busy


def test_at_the_limit_of_clients_a_parked_request_still_reaches_the_next_worker(balanced):
    running = balanced("--restart", "on-failure", workers=1, before=("prlimit", "--nofile=128"))
    with contextlib.ExitStack() as opened:
        connections = [opened.enter_context(running.connect()) for _ in range(40)]
        for connection in connections:
            connection.connect()
        os.kill(running.pids()[0], signal.SIGKILL)
        running.expect("restarting")
        connections[0].request("POST", "/")
        assert connections[0].getresponse().status == 200


def test_a_stop_under_keep_alive_load_loses_nothing(balanced):
    running = balanced("--grace", 60)
    with Load(running.port, keep_alive=True) as load:
        load.wait_for_answers(20)
        running.signal(signal.SIGTERM)
        running.finish()
    assert (load.lost, "warning" in running.text) == (0, False)


def test_a_server_that_binds_the_port_in_native_code_fails_the_launch_with_the_remedy():
    port = free_ports()
    options = "-n", 2, "--listen", f"127.0.0.1:{port}", "--balance", "requests"
    result = run(*options, "--", *GRANIAN.format(host="127.0.0.1", port=port).split(), cwd=HERE, before=UNPRIVILEGED)
    assert (result.returncode, "write {port}" in result.stderr) == (125, True)


@both_servers
def test_a_post_that_reached_a_crashing_worker_is_not_sent_again_and_a_get_is_once(balanced, server):
    running = balanced("--restart", "on-failure", server=server)
    assert running.ask("/crash-once", "POST", b"order")[0] == 502
    assert len(running.log("/crash-once")) == 1
    (running.folder / "crashed").unlink()
    running.wait_for_restarts(1)
    assert running.ask("/crash-once")[0] == 200
    running.wait_for_restarts(2)
    assert running.ask("/crash")[0] == 502
    assert len(running.log("/crash")) == 2


@both_servers
def test_a_large_post_that_a_dead_worker_never_accepted_goes_to_another(balanced, server):
    running = balanced("--restart", "on-failure", "--restart-delay", 600, server=server)
    victim = psutil.Process(running.pids()[0])
    family, upload = [victim, *victim.children()], os.urandom(1 << 20)
    for member in family:
        member.suspend()
    posts = [running.later("/hold/go", "POST", upload) for _ in range(2)]
    until(lambda: running.metric("active_requests") == 2 and running.log("/hold/go"))
    for member in family:
        member.kill()
    (running.folder / "go").touch()
    assert [json.loads(post.result()[1])["digest"] for post in posts] == [hashlib.sha256(upload).hexdigest()] * 2
    assert len(running.log("/hold/go")) == 2


def test_an_unhealthy_worker_gets_no_requests_until_it_recovers(balanced):
    running = balanced("--health", "/health", "--health-timeout", 12)
    sick, healthy = running.pids()
    (running.folder / f"sick-{sick}").touch()
    until(lambda: running.metric("ready") == 0)
    assert {json.loads(running.ask()[1])["pid"] for _ in range(6)} == {healthy}
    (running.folder / f"sick-{sick}").unlink()
    assert len(answering_pids(running.port, 2)) == 2


@both_servers
def test_streams_uploads_long_headers_and_the_clients_address(balanced, server):
    running = balanced(server=server)
    with running.connect() as connection:
        connection.request("GET", "/stream/go", headers={f"X-{index}": "a" * 4000 for index in range(10)})
        response = connection.getresponse()
        assert response.readline() == b"first\n"
        (running.folder / "go").touch()
        assert b"digest" in response.read()
    upload = os.urandom(32 << 20)
    for body in upload, iter([upload[:5], upload[5:]]):
        answer = json.loads(running.ask("/", "POST", body, source_address=("127.0.0.9", 0))[1])
        assert (answer["digest"], answer["client"]) == (hashlib.sha256(upload).hexdigest(), "127.0.0.9")


def test_a_reload_lets_a_long_request_finish(balanced):
    running = balanced("--grace", 60, workers=1)
    long = running.later("/hold/go", "POST")
    (old,) = until(lambda: running.log("/hold/go"))
    reloading = running.pool.submit(running.reload)
    assert json.loads(running.ask()[1])["pid"] != old
    (running.folder / "go").touch()
    assert (json.loads(long.result()[1])["pid"], reloading.result().returncode) == (old, 0)


def test_open_websockets_take_no_place(balanced):
    from websockets.sync.client import connect

    running = balanced(workers=1)
    with contextlib.ExitStack() as opened:
        sockets = [opened.enter_context(connect(f"ws://127.0.0.1:{running.port}", proxy=None)) for _ in range(3)]
        assert running.ask()[0] == 200
        for one in sockets:
            one.send("hello")
            assert one.recv(PATIENCE) == "hello"


def test_an_http_2_client_reaches_workers_that_speak_http_1(balanced):
    import httpx

    running = balanced(workers=1)
    with httpx.Client(http1=False, http2=True, trust_env=False, timeout=PATIENCE) as client:
        response = client.get(f"http://127.0.0.1:{running.port}/")
    assert (response.http_version, response.json()["pid"]) == ("HTTP/2", running.pids()[0])


def test_a_full_queue_answers_503_at_once_and_loses_nothing_in_it(balanced):
    running = balanced("--ncores-per-instance", 1, workers=1)
    requests = [running.later("/hold/go") for _ in range(65)]
    until(lambda: running.metric("queued_requests") == 64)
    assert running.ask()[0] == 503
    until(lambda: running.metric("rejected_requests_total") == 1)
    assert running.scale(2).returncode == 0
    requests += [running.later("/hold/go") for _ in range(10)]
    until(lambda: running.metric("queued_requests") == 73)
    (running.folder / "go").touch()
    assert {request.result()[0] for request in requests} == {200}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1], ids=lambda number: number.name)
def test_haproxy_is_restarted_and_never_outlives_the_launch(balanced, number):
    running = balanced()
    first, workers = running.haproxy(), running.pids()
    running.ask()
    first.send_signal(number)
    running.expect("HAProxy .*restarting it")
    assert answering_pids(running.port, 2) == set(workers)
    second = running.haproxy()
    running.signal(signal.SIGKILL)
    until(lambda: not alive(second.pid))


def test_haproxy_takes_the_reserved_core_and_only_the_named_port_is_public(balanced):
    running = balanced("--reserve-cores", 1, workers=1)
    (worker,) = running.pids()
    assert set(running.haproxy().cpu_affinity()) == os.sched_getaffinity(0) - os.sched_getaffinity(worker)
    (own,) = (one.laddr for one in psutil.Process(worker).net_connections() if one.status == psutil.CONN_LISTEN)
    assert (own.ip, own.port != running.port) == ("127.0.0.1", True)
    assert [one for one in running.haproxy().net_connections("unix") if one.laddr] == []


def test_it_needs_no_writable_file_system(launch):
    port = free_ports()
    read_only = (
        'for place in / /tmp /dev/shm /run; do mount -o remount,bind,ro $place 2>&-; done; ! touch /tmp/x && exec "$@"'
    )
    before = "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", read_only, "sh"
    options = "-n", 2, "--listen", f"127.0.0.1:{port}", "--balance", "requests"
    running = launch(
        *options, "--", "python", "tests/peers/servers/flask_app.py", "127.0.0.1", port, before=before, cwd=ROOT
    )
    running.expect("all 2 workers serve")
    assert len(answering_pids(port, 2)) == 2


def test_the_dry_run_shows_the_real_configuration_which_holds_none_of_the_users_text(balanced):
    options = "-n", 2, "--listen", "unlikely-name:8000", "--health", "/unlikely", "--balance", "requests", "--dry-run"
    balancer = run_json(*options, "--json", "unlikely")["balancer"]
    haproxy = balanced().haproxy()
    assert Path(haproxy.cmdline()[-1].replace("self", str(haproxy.pid))).read_text() == balancer["configuration"]
    assert "    backend requests\n" in run(*options).stdout
    assert run_json("doctor", "--json")["programs"] == {"haproxy": balancer["program"]}


def test_bench_compares_the_two_ways(tmp_path):
    client = "python -c 'from tests.support.load import answering_pids as ask; ask({port}, 2)'"
    arms = "--arms", "pinned", "--arm", "queue=--balance requests", "--rounds", 1, "--warmup", 0, "--client", client
    command = "-n", 2, "--listen", "127.0.0.1:0", "--", *SERVERS["uvicorn"].split()
    result = run("bench", *arms, "--json", tmp_path / "out.json", *command, env={"FOLDER": str(tmp_path)}, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    measured = json.loads((tmp_path / "out.json").read_text())["arms"]
    assert [("balancer" in arm["plan"], len(arm["samples"])) for arm in measured] == [(False, 1), (True, 1)]
