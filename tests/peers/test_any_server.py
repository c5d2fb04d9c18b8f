"""Real servers that the hook cannot hand a port, behind one address."""

import contextlib
import json
import queue
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import gguf
from tests.support.load import Load, connection_to
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, free_ports, require, until

pytestmark = pytest.mark.peers

SERVERS = ROOT / "tests" / "peers" / "servers"
UVICORN = "uvicorn --log-level warning --lifespan off tests.support.model:asgi"
COMMANDS = {
    "node": f"--listen {{address}} --env PORT={{port}} -- node {SERVERS}/node_model.js",
    "node, by requests": f"--listen {{address}} --balance requests --env PORT={{port}} -- node {SERVERS}/node_model.js",
    "granian": "--listen {address} --health / -- granian --interface asginl --port {port} tests.support.model:asgi",
    "uvicorn, its own Unix socket": f"-- {UVICORN} --uds {{path}}",
    "uvicorn, --listen unix:": f"--listen unix:{{path}} --health /health -- {UVICORN} --uds {{path}}",
    "uvicorn, a Unix socket by requests": f"--listen unix:{{path}} --balance requests -- {UVICORN}",
    "gunicorn, its own Unix socket": "-- gunicorn --log-level error --preload -b unix:{path} tests.support.model:wsgi",
}


@pytest.fixture
def serve(launch, tmp_path):
    def start(words, *more):
        (tmp_path / "model").write_text("one")
        port, path = free_ports(), tmp_path / "app.sock"
        arguments = words.replace("{address}", f"127.0.0.1:{port}").replace("{path}", str(path)).split()
        env = {"MODEL": str(tmp_path / "model"), "XDG_RUNTIME_DIR": str(tmp_path)}
        running = launch("-n", 2, *arguments, *more, env=env, before=UNPRIVILEGED, cwd=ROOT)
        running.expect("all 2 workers serve")
        running.model, running.port = tmp_path / "model", path if "{path}" in words else port
        return running

    return start


@pytest.fixture
def grpc():
    """The quick tier collects this file without it."""
    return pytest.importorskip("grpc")


def reload_twice(running, break_model):
    """Onto the same model, which replaces both workers, and then onto a broken one, which replaces none."""
    first = set(running.pids())
    result = running.reload()
    assert (result.returncode, "may be lost" in result.stdout) == (0, False), result.stderr + running.so_far()
    second = set(running.pids())
    break_model()
    assert (running.reload().returncode, set(running.pids()), first & second) == (125, second, set())
    return first, second


@pytest.mark.parametrize("name", COMMANDS)
def test_no_request_is_lost_to_a_reload_or_a_broken_model(serve, name):
    running = serve(COMMANDS[name])
    with Load(running.port, clients=4, keep_alive="Unix" not in name and "unix" not in name) as load:
        load.wait_for_workers(2)
        reload_twice(running, lambda: running.model.write_text("crash"))
        load.wait_for_workers(4)
        load.wait_for_answers(load.served.total() + 20)
    assert (load.lost, load.refused) == (0, 0)
    running.signal(15)
    assert (running.finish() in (0, 143), "FileNotFoundError" in running.text) == (True, False), running.text
    assert not list(running.model.parent.glob("app.sock"))


@contextlib.contextmanager
def repeated(ask, clients=4):
    """Count the outcomes of asking again and again. A failure is raised at the end."""
    over, outcomes = threading.Event(), Counter()

    def client():
        while not over.is_set():
            outcomes[ask()] += 1

    with ThreadPoolExecutor(clients) as threads:
        futures = [threads.submit(client) for _ in range(clients)]
        try:
            yield outcomes
        finally:
            over.set()
    for future in futures:
        future.result()


def complete(port, tokens, stream=False):
    connection = connection_to(port)
    body = {"prompt": "w1", "n_predict": tokens, "temperature": 0, "stream": stream}
    connection.request("POST", "/completion", json.dumps(body))
    return connection.getresponse()


def test_llama_server(serve, tmp_path):
    model = gguf.write(tmp_path / "model.gguf", width=256, hidden=1024, layers=4)
    options = "--listen {address} --health /health --balance requests --"
    running = serve(options, require("llama-server"), "--log-disable", "-c", 1024, "-m", model, "--port", "{port}")
    stream = complete(running.port, 700, stream=True)
    assert json.loads(stream.readline().removeprefix(b"data:"))["tokens_predicted"] == 1
    with repeated(lambda: json.load(complete(running.port, 4))["content"], 2) as answers, ThreadPoolExecutor() as rest:
        events = rest.submit(lambda: [json.loads(line[5:]) for line in stream if line.strip()])
        assert not events.done()
        reload_twice(running, lambda: (model.unlink(), model.write_text("broken")))
        before = answers.total()
        until(lambda: answers.total() > before + 4, "more answers")
    assert (len(answers), events.result()[-1]["tokens_predicted"], events.result()[-1]["stop"]) == (1, 700, True)


@pytest.mark.parametrize("options", ["", "--balance requests --concurrency 2"])
def test_grpc(serve, grpc, options):
    words = f"--listen {{address}} --protocol grpc --health /Model --ready-timeout 5 {options} --"
    running = serve(words, sys.executable, SERVERS / "grpc_model.py", "{port}")
    with grpc.insecure_channel(f"127.0.0.1:{running.port}") as channel:
        who, messages = channel.unary_unary("/Model/Who"), queue.Queue()
        stream = channel.stream_stream("/Model/Echo")(iter(messages.get, None), timeout=4 * PATIENCE)
        messages.put(b"")
        streaming = int(next(stream))

        def go_on_once_replaced():
            running.expect("waiting for the old worker|the reload is done")
            messages.put(b"")
            messages.put(None)
            return list(map(int, stream))

        with repeated(lambda: int(who(b"", timeout=PATIENCE))) as answers, ThreadPoolExecutor() as beside:
            until(lambda: len(answers) == 2, "one channel to reach both workers")
            rest = beside.submit(go_on_once_replaced)
            first, second = reload_twice(running, lambda: running.model.write_text("crash" if options else "unready"))
            until(lambda: answers.keys() == first | second, "answers from the new workers")
        assert rest.result() == [streaming]


def test_large_grpc_calls_that_wait_do_not_stop_the_others_of_their_channel(serve, grpc):
    words = "--listen {address} --protocol grpc --balance requests --"
    running = serve(words, sys.executable, SERVERS / "grpc_model.py", "{port}")
    with grpc.insecure_channel(f"127.0.0.1:{running.port}") as channel:
        for size, callers in (600_000, 4), (600_000, 16), (4_000_000, 8):
            calls = [channel.unary_unary("/Model/Who").future(bytes(size), timeout=PATIENCE) for _ in range(callers)]
            assert {int(call.result()) for call in calls} <= set(running.pids())


def test_grpc_calls_wait_for_the_first_worker(launch, grpc, tmp_path):
    (tmp_path / "model").write_text("one")
    port, slowly = free_ports(), ("sh", "-c", 'sleep 1; exec "$@"', "sh", sys.executable, SERVERS / "grpc_model.py")
    options = "--listen", f"127.0.0.1:{port}", "--protocol", "grpc"
    launch(*options, *slowly, "{port}", env={"MODEL": str(tmp_path / "model")}).expect("listening on")
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        calls = [channel.unary_unary("/Model/Who").future(b"", timeout=PATIENCE) for _ in range(5)]
        assert len({call.result() for call in calls}) == 1
