"""Where weights really lie. Each file is written from node 0, and so is in that node's page cache to begin with."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.guest.cgroups import Cgroup
from tests.peers.weighty import write_model
from tests.support import gguf, mapping
from tests.support.load import connection_to
from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, assert_refused, parse_reports, run, run_json, until

WORKER = "--", sys.executable, mapping.__file__
SIZE = 8 << 20


@pytest.fixture(autouse=True)
def on_node_0(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    everywhere = os.sched_getaffinity(0)

    def written(write, *arguments, **keywords):
        os.sched_setaffinity(0, [0])
        try:
            return write(*arguments, **keywords)
        finally:
            os.sched_setaffinity(0, everywhere)

    return written


def write_weights(seed):
    """Lay the files out as Hugging Face's cache does, and return their sum."""
    data = np.random.default_rng(seed).integers(0, 255, SIZE, np.uint8)
    shutil.rmtree("hub", ignore_errors=True)
    os.makedirs("hub/blobs")
    data.tofile("hub/blobs/0")
    save_file({"weights": data}, "hub/blobs/1")
    np.save("hub/blobs/2.npy", data)
    for name, blob in ("bin", "0"), ("safetensors", "1"), ("npy", "2.npy"):
        os.symlink(f"blobs/{blob}", f"hub/model.{name}")
    return zlib.crc32(data)


def local_parts(files, node, least=SIZE // 2):
    return [
        pages.get(str(node), 0) / total for pages in files.values() if (total := sum(pages.values())) * 4096 > least
    ]


@pytest.mark.thorough
def test_the_workers_of_map_get_their_own_copies(on_node_0):
    expected = on_node_0(write_weights, 0)
    for_each_line = "--", "sh", "-c", 'lines=$(cat); for name in $lines; do "$@" $name; done', "sh", *WORKER[1:]
    result = run("map", "-n", 2, "--mirror", "hub", *for_each_line, input="hub/model.bin\n" * 2)
    workers = parse_reports(result.stdout)
    assert [worker["sums"] for worker in workers] == [[expected]] * 2, result.stderr
    assert [min(local_parts(worker["files"], node)) >= 0.95 for node, worker in enumerate(workers)] == [True, True]


def test_mmap_safetensors_and_numpy_also_after_a_reload(launch, on_node_0):
    files = "hub/model.bin", "hub/model.safetensors", "hub/model.npy"
    expected = on_node_0(write_weights, 0)
    running = launch(
        "-n", 2, "--ready-after", 1, "--mirror", "hub", *WORKER, *files, env={"STAY": "1"}, before=UNPRIVILEGED
    )
    for started in 2, 4:
        for node, worker in enumerate(running.ready(started)):
            parts = local_parts(worker["files"], node)
            assert (worker["sums"], len(parts), min(parts) >= 0.95) == ([expected] * 3, 3, True), worker
        if started == 2:
            assert run_json("ps", "--json", running.pid)["findings"] == []
            expected = on_node_0(write_weights, 1)
            running.reload().check_returncode()
    until(lambda: [len(os.listdir(f"cache/cpulaunch/mirror/node{node}")) for node in (0, 1)] == [3, 3])


def test_ps_names_the_file_that_is_remote(launch, on_node_0, tmp_path):
    expected = on_node_0(write_weights, 0)
    running = launch("-n", 2, *WORKER, "hub/model.bin", env={"STAY": "1"})
    assert [worker["sums"] for worker in running.ready(2)] == [[expected]] * 2
    report = run_json("ps", "--json", running.pid)
    (finding,) = report["findings"]
    assert (finding["code"], finding["hint"]) == ("remote-weights", f"launch with --mirror {tmp_path}/hub")
    assert "hub/blobs/0" in finding["message"]
    assert ("worker 0" in finding["message"], "worker 1" in finding["message"]) == (False, True)
    assert report["workers"][1]["remote_bytes"] >= SIZE


@pytest.mark.thorough  # The test of safetensors and numpy covers the same mapping.
def test_llama_server(launch, on_node_0, tmp_path):
    model = on_node_0(gguf.write, tmp_path / "model.gguf", width=512, hidden=1024, layers=2)
    options = "-n", 2, "--threads", 1, "--base-port", 8000, "--health", "/health", "--health-timeout", PATIENCE
    command = "--", "llama-server", "--log-disable", "-c", 256, "-np", 1, "-m", model, "--port", "{port}"
    answers, is_local = set(), []
    for mirror in (), ("--mirror", model):
        running = launch(*options, *mirror, *command)
        running.expect("all 2 workers serve")
        for node, worker in enumerate(json.loads(running.status("--json").stdout)["workers"]):
            connection = connection_to(8000 + node)
            connection.request("POST", "/completion", json.dumps({"prompt": "w1", "n_predict": 4, "temperature": 0}))
            answers.add(json.load(connection.getresponse())["content"])
            files = {path: one for path, one in mapping.mapped_files(worker["pid"]).items() if str(tmp_path) in path}
            is_local += [part >= 0.95 for part in local_parts(files, node)]
            connection.close()
        running.signal(signal.SIGTERM)
        running.finish()
    assert (len(answers), is_local) == (1, [True, False, True, True])


ONNX_WORKER = """
import json, os, zlib, numpy, onnxruntime
from tests.support.mapping import mapped_files
session = onnxruntime.InferenceSession("model.onnx")
result = session.run(None, {"x": numpy.ones([1, 1024], "float32")})[0]
files = {path: pages for path, pages in mapped_files().items() if path.endswith(".weights")}
report = {"rank": int(os.environ["CPULAUNCH_WORKER_RANK"]), "sum": zlib.crc32(result), "files": files}
os.write(1, json.dumps(report).encode() + b"\\n")
"""


def test_onnx_weights_under_preload_need_no_flag(on_node_0, tmp_path):
    on_node_0(write_model, tmp_path / "model.onnx")
    result = run("-n", 4, "--preload", "--strict", "--", "python", "-c", ONNX_WORKER, env={"PYTHONPATH": str(ROOT)})
    workers = parse_reports(result.stdout)
    assert (len(workers), len({worker["sum"] for worker in workers})) == (4, 1), result.stderr
    assert [[part >= 0.95 for part in local_parts(one["files"], one["rank"] // 2)] for one in workers] == [[True]] * 4
    assert len({path for worker in workers for path in worker["files"]}) == 2


def test_too_little_disk_or_memory(on_node_0, tmp_path):
    on_node_0(write_weights, 0)
    (tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40M", "small", "small"], check=True)
    command = "-q", "-n", 2, "--mirror", "hub", "true"
    result = run(*command, env={"XDG_CACHE_HOME": str(tmp_path / "small")})
    assert_refused(result, "needs 48 MiB in", "has 40 MiB free", status=125)
    assert_refused(run(*command, before=Cgroup(memory=56 << 20).enter), "needs 48 MiB of memory", status=125)


@pytest.mark.thorough
def test_tune_tries_a_mirror_of_what_it_sees_remote(on_node_0, tmp_path):
    on_node_0(write_weights, 0)
    program = f"import runpy, time; held = runpy.run_path({mapping.__file__!r}, {{}}, '__main__'); time.sleep(5)"
    options = "-n", 2, "--ncores-per-instance", 1, "--core-list", "0,4", "--rounds", 1, "--warmup", 0, "--budget", 150
    run("tune", *options, "--json", "tuned", "--", sys.executable, "-c", program, "hub/model.bin")
    arms = {arm["name"]: arm for arm in json.loads((tmp_path / "tuned").read_text())["explored"]}
    assert arms["2 x 1"]["samples"][0]["remote_files"] == [f"{tmp_path}/hub/blobs/0"]
    assert arms["2 x 1 +mirror"]["samples"][0]["remote_files"] == []
