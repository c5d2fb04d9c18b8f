"""Good and bad releases of real servers: sentence-transformers, MLServer, mosec and uvicorn."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.installing import own_python
from tests.support.releasing import Clients, ask, releases, reload, serving
from tests.support.running import ROOT, free_ports, require, until

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]
LOADING = 300

MLSERVER_MODEL = """
import asyncio, os
from mlserver import MLModel
from mlserver.types import InferenceResponse

class Model(MLModel):
    async def load(self):
        await asyncio.sleep(2)
        assert os.environ["MODEL"] != "corrupt"
        return True

    async def predict(self, payload):
        return InferenceResponse(model_name=self.name, id=os.environ["MODEL"], outputs=[])
"""
MOSEC = """
import os
from mosec import Server, Worker

class Model(Worker):
    def forward(self, data):
        assert os.environ["MODEL"] != "broken"
        return {"model": os.environ["MODEL"]}

if __name__ == "__main__":
    server = Server()
    server.append_worker(Model)
    server.run()
"""


def models(folder):
    """Make two models that work, one that is corrupt, one whose loading hangs, and one that loads and cannot infer."""
    from huggingface_hub import snapshot_download

    name, files = "sentence-transformers/all-MiniLM-L6-v2", ["*.json", "*.txt", "model.safetensors"]
    source = Path(snapshot_download(name, allow_patterns=files))

    def link(original, copy):
        os.symlink(os.path.realpath(original), copy)

    for one in "one", "two", "corrupt", "hanging", "mismatched":
        shutil.copytree(source, folder / one, copy_function=link)
    for path in "corrupt/model.safetensors", "hanging/modules.json", "mismatched/tokenizer.json":
        (folder / path).unlink()
    (folder / "corrupt/model.safetensors").write_bytes(b"half a download")
    os.mkfifo(folder / "hanging/modules.json")  # Reading it blocks, as on a network disk that is gone.
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["hello"] = 40_000  # The model has no such row.
    (folder / "mismatched/tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.thorough
def test_sentence_transformers_goes_through_good_and_bad_releases_and_loses_no_request(launch, tmp_path):
    models(tmp_path)
    port, body = free_ports(), tmp_path / "one.json"
    body.write_text('{"text": "hello world"}')
    options = "--restart", "on-failure", "--health", "/health", "--request", "POST /embed", "--body", body
    command = sys.executable, ROOT / "tests/peers/servers/sentences.py", port
    running = serving(launch("-n", 2, *options, "--", *command, env={"MODEL": str(tmp_path / "one")}), LOADING)

    def outcome(status):
        names = {json.loads(one)["model"] for one in clients.next_answers(10)}
        return status, running.status().returncode, releases(running), names

    with Clients(port, "POST", "/embed", body.read_bytes(), pause=0.1) as clients:
        assert outcome(reload(running, f"MODEL={tmp_path}/two").returncode) == (0, 0, [2, 2], {"two"})
        assert outcome(reload(running, f"MODEL={tmp_path}/corrupt").returncode) == (125, 0, [2, 2], {"two"})
        hanging = launch("reload", "--pid", running.pid, "--env", f"MODEL={tmp_path}/hanging")
        hanging.expect("the new worker 0 does not serve after", 2)
        hanging.signal(signal.SIGINT)
        assert outcome(hanging.finish()) == (130, 0, [2, 2], {"two"})
        result = reload(running, f"MODEL={tmp_path}/mismatched")
        assert outcome(result.returncode) == (125, 0, [2, 2], {"two"})
        assert "POST /embed gave status 500: Internal Server Error" in result.stderr
        assert outcome(reload(running, f"MODEL={tmp_path}/one").returncode) == (0, 0, [6, 6], {"one"})
    assert set(clients.outcomes) == {200}


@pytest.mark.thorough
@pytest.mark.parametrize("sign", ["--request", "--health", "no flag"])
def test_mlserver_which_opens_its_port_before_it_loads(launch, tmp_path, sign):
    port, infer, body = free_ports(), "/v2/models/model/infer", '{"inputs": []}'
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": 0, "parallel_workers": 0, "metrics_endpoint": None}
    settings["debug"] = False  # A line for each request would fill the pipe of the launch's output.
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    (tmp_path / "model-settings.json").write_text('{"name": "model", "implementation": "model.Model"}')
    (tmp_path / "model.py").write_text(MLSERVER_MODEL)
    (tmp_path / "one.json").write_text(body)
    options = {
        "--request": (sign, f"POST {infer}", "--body", "one.json"),
        "--health": (sign, "/v2/models/model/ready"),
        "no flag": ("--max-restarts", 1),
    }[sign]
    command = own_python("mlserver", "mlserver==1.7.0").with_name("mlserver"), "start", "."
    running = launch("-n", 2, "--restart", "on-failure", *options, "--", *command, cwd=tmp_path, env={"MODEL": "one"})
    serving(running, LOADING)
    if sign == "no flag":
        assert "accepted a connection, which does not show" in reload(running).stdout
        reload(running, "MODEL=corrupt")
        running.expect(r"worker \d exited with status 0.*restarting it")
        assert running.process.poll() != 0
        return
    with Clients(port, "POST", infer, body, pause=0.05) as clients:
        assert reload(running, "MODEL=two").returncode == 0
        good = running.pids()
        assert (reload(running, "MODEL=corrupt").returncode, running.pids()) == (125, good)
    assert (set(clients.outcomes), running.status().returncode) == ({200}, 0)


@pytest.mark.thorough
def test_mosec_whose_rust_child_binds_the_port(launch, tmp_path):
    require("haproxy")
    port = free_ports()
    (tmp_path / "serve.py").write_text(MOSEC)
    (tmp_path / "one.json").write_text("{}")
    options = "--listen", f"127.0.0.1:{port}", "--request", "POST /inference", "--body", "one.json"
    command = own_python("mosec", "mosec==0.9.8"), "serve.py", "--address", "127.0.0.1", "--port", "{port}"
    running = serving(launch("-n", 2, *options, "--", *command, cwd=tmp_path, env={"MODEL": "one"}), LOADING)
    with Clients(port, "POST", "/inference", "{}", pause=0.05) as clients:
        assert [reload(running, f"MODEL={name}").returncode for name in ("two", "broken")] == [0, 125]
    assert (set(clients.outcomes), json.loads(ask(port, "POST", "/inference", "{}")[1])) == ({200}, {"model": "two"})


def test_uvicorn_with_a_limit_on_requests_is_restarted(service):
    running = service("-n", 2, "--restart", "on-failure", server="uvicorn", env={"UVICORN_LIMIT_MAX_REQUESTS": "30"})
    with Clients(running.wait_until_serving().port, pause=0) as clients:
        until(lambda: clients.outcomes[200] > 120)
    assert running.expect("exited with status 0; restarting it", 2)
