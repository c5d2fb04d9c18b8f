"""Real, unmodified servers behind one port, with no capability."""

import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.load import Load, answering_pids, get
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, free_ports, require, thread_masks

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]

HERE = Path(__file__).with_name("servers")
SERVERS = {
    "uvicorn.run": "python fastapi_app.py {host} {port}",
    "uvicorn": "uvicorn --log-level warning --host {host} --port {port} fastapi_app:app",
    "fastapi run": "fastapi run --host {host} --port {port} fastapi_app.py",
    "Flask": "python flask_app.py {host} {port}",
    "aiohttp": "python aiohttp_app.py {host} {port}",
    "hypercorn": "hypercorn --bind {host}:{port} fastapi_app:app",
    "gunicorn": "gunicorn --bind {host}:{port} flask_app:app",
    "waitress": "python flask_app.py {host} {port} waitress",
    "tornado": "python tornado_app.py {host} {port}",
    "gevent": "python flask_app.py {host} {port} gevent",
}
GRANIAN = "granian --interface asgi --host {host} --port {port} fastapi_app:app"
UV_RUN = "uv run --no-project --offline --no-cache "


@pytest.fixture
def serve(launch, tmp_path):
    def start(line, *options, listen=False, host="127.0.0.1", before=()):
        port = free_ports()
        if listen:
            options += "--listen", f"{host}:{port}"
        command = shlex.split(line.format(host=host, port=port))
        env = {"XDG_RUNTIME_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        return launch(*options, "--", *command, before=(*before, *UNPRIVILEGED), cwd=HERE, env=env), port

    return start


@pytest.mark.parametrize("name", SERVERS)
def test_with_no_flag_four_workers_share_the_servers_own_port(serve, two_cpus, name):
    running, port = serve(SERVERS[name], "-n", 4)
    running.expect(f"all 4 workers serve on 127.0.0.1:{port}")
    masks = sorted(thread_masks(pid).pop() for pid in answering_pids(port, 4))
    assert masks == [(cpu,) for cpu in two_cpus for _ in range(2)]


@pytest.mark.parametrize("name", SERVERS)
def test_with_listen_a_server_that_binds_that_port_gets_its_socket(serve, name):
    running, port = serve(SERVERS[name], "-n", 2, listen=True)
    assert len(answering_pids(port, 2)) == 2
    running.expect("all 2 workers serve")


def test_the_manual_lists_the_servers_that_are_tested():
    table = (ROOT / "docs" / "serving.md").read_text().partition("## Commands that work")[2].partition("\n## ")[0]
    listed = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)).lower()
    assert [name for name in (*SERVERS, "granian", "gRPC") if name.lower() not in listed] == []


@pytest.mark.parametrize(
    "line",
    [
        UV_RUN + "gunicorn flask_app:app",
        UV_RUN + SERVERS["uvicorn.run"],
        "sh -c 'gunicorn flask_app:app; exit'",
        "python -c 'import subprocess, sys; subprocess.run(sys.argv[1:])' " + SERVERS["uvicorn"],
    ],
    ids=["uv run gunicorn", "uv run python", "a shell without exec", "a wrapper that closes fd 3"],
)
def test_listen_reaches_a_server_behind_a_wrapper(serve, line):
    _, port = serve(line, "-n", 2, listen=True)
    assert len(answering_pids(port, 2)) == 2


@pytest.mark.parametrize("listen", [False, True], ids=["no flag", "--listen"])
@pytest.mark.parametrize("name", ["uvicorn.run", "aiohttp"])
def test_a_name_with_two_addresses_is_served_on_both(serve, tmp_path, name, listen):
    (tmp_path / "hosts").write_text("::1 localhost\n127.0.0.1 localhost\n")
    mount = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    own_hosts = require("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"
    running, port = serve(SERVERS[name], "-n", 2, host="localhost", listen=listen, before=own_hosts)
    running.expect("all 2 workers serve")
    assert answering_pids(port, 2, host="::1") == answering_pids(port, 2, host="127.0.0.1")


@pytest.mark.parametrize("listen", [False, True], ids=["no flag", "--listen"])
def test_granian_which_sets_reuseport_itself_answers_every_request(serve, listen):
    running, port = serve(GRANIAN, "-n", 2, listen=listen)
    running.expect("worker 1: ")
    with Load(port, clients=8) as load:  # from before it has bound the port
        load.wait_for_workers(2)
        load.wait_for_answers(200)
    assert load.lost == 0


def test_grpc_which_sets_reuseport_itself_answers_every_request(serve):
    running, port = serve("python grpc_app.py {host} {port}", "-n", 2, listen=True)
    running.expect("listening on")
    client = f"""
import grpc
pids, calls = set(), 0
while len(pids) < 2 or calls < 50:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel("127.0.0.1:{port}", options) as channel:
        pids.add(channel.unary_unary("/Server/Who")(b"", timeout={PATIENCE}))
    calls += 1
print(len(pids))"""
    assert subprocess.check_output(["python", "-c", client], text=True, timeout=2 * PATIENCE) == "2\n"
    running.expect("all 2 workers serve")


@pytest.mark.parametrize("name", ["uvicorn.run", "Flask", "gunicorn"])
def test_with_no_flag_scale_and_term_lose_no_request(serve, name):
    running, port = serve(SERVERS[name], "-n", 2)
    running.expect("all 2 workers serve")
    with Load(port, clients=8) as load:
        load.wait_for_workers(2)
        for count, answered in (1, 3), (2, 5):
            assert running.scale(count).returncode == 0
            load.wait_for_workers(answered)
        assert load.refused == 0
        running.signal(signal.SIGTERM)
        assert running.finish() in (0, 143)
    assert load.lost == 0


@pytest.mark.parametrize("line", [GRANIAN, "python grpc_app.py {host} {port}"], ids=["granian", "gRPC"])
def test_servers_that_share_a_port_by_themselves_are_seen_to_serve_and_can_be_reloaded(serve, line):
    running, _ = serve(line, "-n", 2)
    assert running.status("--wait", PATIENCE - 5).returncode == 0
    assert (running.reload().returncode, running.status().returncode) == (0, 0)


def test_a_metrics_port_is_shared_and_does_not_show_that_a_worker_serves(serve):
    code = "import prometheus_client, os, signal; prometheus_client.start_http_server({port}, '{host}')"
    code += "; os.write(1, b'up '); signal.pause()"
    running, port = serve(f'python -c "{code}"', "-n", 2)
    running.expect("up ", 2)
    assert get(port, "/metrics").count(b"python_info{") == 2
    assert (running.status("--wait", 1).stdout.count(" running "), running.reload().returncode) == (2, 125)
    running.signal(signal.SIGTERM)
    running.finish()
    assert "workers serve" not in running.text
