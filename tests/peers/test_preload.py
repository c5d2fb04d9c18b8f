"""`--preload` on real libraries and servers, unmodified and with no capability."""

import json
import os
import re
import shlex
from pathlib import Path

import psutil
import pytest

from cpulaunch.hook.preload.libraries import SAFE
from tests.peers.test_ports import HERE, SERVERS
from tests.support.load import answering_pids, get
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, free_ports, parse_reports, run

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]
RANK = "CPULAUNCH_WORKER_RANK"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "cpulaunch"


def template_of(running):
    children = psutil.Process(running.pid).children()
    (template,) = (one for one in children if "PYTHONPATH" in one.environ() and RANK not in one.environ())
    return template


def mapped(process):
    return {region.path for region in process.memory_maps()}


def test_each_listed_library_gives_the_same_results_with_several_threads_and_other_random_numbers():
    """Unpinned, since OpenBLAS starts no more threads than it has CPUs."""
    command = "--backend", "none", "--threads", 2, "--", "python", "-m", "tests.peers.listed_libraries"
    details = {"cwd": ROOT, "before": UNPRIVILEGED, "timeout": 6 * PATIENCE}
    (ordinary,) = parse_reports(run(*command, **details).stdout)
    result = run("-n", 2, "--preload", *command, **details)
    assert (result.returncode, result.stderr.count("--preload")) == (0, 1), result.stderr
    imported = re.search("--preload has imported (.*)", result.stderr)[1].split(", ")
    assert set(imported) == set(ordinary["results"]) == SAFE
    first, second = parse_reports(result.stdout)
    assert first["results"] == second["results"] == ordinary["results"]
    assert first["threads"] == second["threads"] == ordinary["threads"] == 2
    assert not set(first["chance"]) & set(second["chance"])


def test_a_listed_library_that_is_run_as_a_module_is_not_run_twice():
    result = run("-n", 2, "--preload", "--", "python", "-m", "uvicorn", "--version")
    assert ("has imported uvicorn" in result.stderr, "RuntimeWarning" in result.stderr) == (True, False)


def test_a_seed_for_torch_from_a_named_module_holds(tmp_path):
    (tmp_path / "seeding.py").write_text("import torch\ntorch.manual_seed(7)")
    command = "python", "-c", "import os, seeding; os.write(1, b'%d ' % seeding.torch.initial_seed())"
    assert run("-n", 2, "--strict", "--preload-module", "seeding", "--", *command, cwd=tmp_path).stdout == "7 7 "


@pytest.mark.parametrize("listen", [False, True], ids=["its own port", "--listen"])
@pytest.mark.parametrize("name", ["uvicorn.run", "uvicorn", "fastapi run", "hypercorn", "gunicorn"])
def test_real_servers_are_forked_and_share_a_port(launch, name, listen):
    port = free_ports()
    command = shlex.split(SERVERS[name].format(host="127.0.0.1", port=port))
    options = ["--listen", f"127.0.0.1:{port}"] if listen else []
    running = launch("-n", 2, "--preload", "--strict", *options, "--", *command, cwd=HERE, before=UNPRIVILEGED)
    running.expect("all 2 workers serve")
    assert len(answering_pids(port, 2)) == 2
    framework = "markupsafe" if name == "gunicorn" else "pydantic_core"
    assert any(framework in path for path in mapped(template_of(running)))
    assert "too late" not in running.text


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("uvicorn --env-file {folder}/variables --port {port} fastapi_app:app", "sets PYDANTIC_DISABLE_PLUGINS"),
        ("gunicorn -k gevent --bind 127.0.0.1:{port} flask_app:app", "patches for gevent or eventlet"),
    ],
)
def test_a_server_that_prepares_for_its_imports_is_seen_to(launch, tmp_path, line, action):
    port = free_ports()
    (tmp_path / "variables").write_text("PYDANTIC_DISABLE_PLUGINS=1\n")
    command = shlex.split(line.format(folder=tmp_path, port=port))
    running = launch("-n", 2, "--preload", "--", *command, cwd=HERE, before=UNPRIVILEGED)
    running.expect(f"the program {action} too late", 2)
    assert len(answering_pids(port, 2)) == 2


def test_minilm_gives_the_same_embedding_from_mapped_weights(launch, cache):
    embeddings = []
    for options in ["--supervise", "--threads", 1], ["-n", 2, "--preload", "--strict"]:
        port = free_ports()
        running = launch(*options, "python", "minilm.py", "flask", port, cwd=HERE, before=UNPRIVILEGED)
        answer = json.loads(get(port, "/embed/cores"))
        embeddings.append(answer["embedding"])
        weights = [path for path in mapped(psutil.Process(answer["pid"])) if path.startswith(str(cache))]
        assert bool(weights) == ("--preload" in options)
        running.close()
    assert embeddings[0] == embeddings[1]
