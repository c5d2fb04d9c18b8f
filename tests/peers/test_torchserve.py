"""Unmodified TorchServe, in the four scenarios of its own affinity tests, and with two models."""

import json
import os
import subprocess
import urllib.request

import psutil
import pytest

from tests.support.running import PATIENCE, free_ports, require, script, thread_masks, until

pytestmark = pytest.mark.peers

HANDLER = """
import os, torch
model = torch.nn.Linear(1, 1)
torch.nn.init.constant_(model.weight, 2), torch.nn.init.constant_(model.bias, 1)
def handle(requests, context):
    answer = {"prediction": model(torch.tensor([20.0])).item(), "pid": os.getpid(), "threads": torch.get_num_threads()}
    return requests and [answer] * len(requests)
"""
CONFIG = """
inference_address=http://127.0.0.1:{0}
management_address=http://127.0.0.1:{1}
metrics_address=http://127.0.0.1:{2}
grpc_inference_port={3}
grpc_management_port={4}
disable_system_metrics=true
cpu_launcher_enable=true
cpu_launcher_args=--use_logical_core {args}
"""


def call(port, path, method):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", b"x" if "predictions" in path else None, method=method
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=4 * PATIENCE) as response:
        return json.load(response)


def start(launch, tmp_path, args="", numactl=True):
    require("java")
    port = free_ports(5)
    (tmp_path / "handler.py").write_text(HANDLER)
    (tmp_path / "config.properties").write_text(CONFIG.format(*range(port, port + 5), args=args))
    archive = "--model-name", "tiny", "--version", "1", "--handler", "handler.py"
    subprocess.run(["torch-model-archiver", *archive], cwd=tmp_path, check=True)
    # A PATH of just what TorchServe needs, so that numactl can be left out.
    (tmp_path / "bin").mkdir()
    for program in ("java", "hostname", "taskset", "true", "sh", "kill", *["numactl"] * numactl):
        script(tmp_path / "bin" / program, f'#!/bin/sh\nexec {require(program)} "$@"')
    env = {"PATH": f"{os.path.dirname(require('torchserve'))}:{tmp_path / 'bin'}", "TMPDIR": str(tmp_path)}
    options = "--foreground", "--ncs", "--disable-token-auth", "--enable-model-api", "--model-store", "."
    # TorchServe logs more than a pipe holds.
    to_file = "sh", "-c", 'exec "$@" >torchserve.log 2>&1', "sh"
    running = launch("redirect", "--", "torchserve", "--start", *options, cwd=tmp_path, env=env, before=to_file)
    until(lambda: "Model server started" in "".join(log.read_text() for log in tmp_path.glob("*.log")))
    return running, port


def pids_of(port, model, count):
    def settled():
        workers = call(port + 1, f"/models/{model}", "GET")[0]["workers"]
        return [worker["status"] for worker in workers] == ["READY"] * count and workers

    return [worker["pid"] for worker in until(settled)]


def test_two_models_get_a_core_each(launch, tmp_path, two_cpus):
    _, port = start(launch, tmp_path, "--ncores_per_instance 1")
    for model in "ab":
        call(port + 1, f"/models?url=tiny.mar&model_name={model}&initial_workers=1&synchronous=false", "POST")
    masks = [mask for model in "ab" for pid in pids_of(port, model, 1) for mask in thread_masks(pid)]
    assert sorted(masks) == [(cpu,) for cpu in two_cpus]
    assert [call(port, f"/predictions/{model}", "POST")["prediction"] for model in "ab"] == [41, 41]


@pytest.mark.parametrize("numactl", [True, False], ids=["numactl", "no numactl"])
def test_one_worker_several_scale_up_and_scale_down(launch, tmp_path, two_cpus, numactl):
    running, port = start(launch, tmp_path, numactl=numactl)

    def check(expected):
        pids = pids_of(port, "tiny", len(expected))
        assert sorted(mask for pid in pids for mask in thread_masks(pid)) == expected
        answer = call(port, "/predictions/tiny", "POST")
        assert (answer["prediction"], answer["threads"], answer["pid"] in pids) == (41, len(expected[0]), True)
        for pid in pids:
            assert psutil.Process(pid).environ()["CPULAUNCH_WORKER_COUNT"] == str(len(expected))
            with open(f"/proc/{pid}/numa_maps") as maps:
                assert maps.readline().split()[1].startswith("prefer") == numactl

    one, two = [tuple(two_cpus)], [(cpu,) for cpu in two_cpus]
    call(port + 1, "/models?url=tiny.mar&initial_workers=1&synchronous=true", "POST")
    check(one)
    call(port + 1, "/models/tiny?min_worker=2&synchronous=true", "PUT")
    check(two)
    call(port + 1, "/models/tiny", "DELETE")
    call(port + 1, "/models?url=tiny.mar&initial_workers=2&synchronous=true", "POST")
    check(two)
    call(port + 1, "/models/tiny?min_worker=1&synchronous=true", "PUT")
    check(one)
    assert running.process.poll() is None
