"""Memory under each allocator setting: on a long run with varying input shapes, or in a threaded server."""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import models

import cpulaunch
from cpulaunch.planning.variables import THREAD_VARIABLES

REQUESTS = {"minilm-onnx": 300, "minilm-torch": 200, "resnet-torch": 100}
LOAD_TIMEOUT = 300
IN_TURN = 6
DEFAULT, KEEP = "--memory-allocator default", "--memory-allocator keep"


def peak(model: str, options: str) -> float:
    """Return the mean peak of two workers, in MiB."""
    script = [str(Path(__file__).with_name("models.py")), model, "--varied", str(REQUESTS[model])]
    command = ["cpulaunch", "-n", "2", "--prefix", *shlex.split(options), "--", *script]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr[-2000:])
    return statistics.mean(int(size) / 1024 for size in re.findall(r"VmHWM:\s*(\d+)", run.stdout))


def against_by_hand(model: str, requests: int, options: str) -> None:
    """Print the memory of a worker under cpulaunch and of one pinned by hand, which run at once on a core each."""
    script = [sys.executable, models.__file__, model, "--varied", str(requests)]
    first, second = (str(worker.cpus) for worker in cpulaunch.plan(2, ncores_per_instance=1).workers)
    launchers = (
        ["cpulaunch", "-q", "--core-list", first, *shlex.split(options), "--"],
        ["env", *(f"{name}=1" for name in THREAD_VARIABLES), "taskset", "-c", second],
    )
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(partial(subprocess.run, capture_output=True, text=True), (one + script for one in launchers))
        )
    for run in runs:
        if run.returncode:
            sys.exit(run.stderr[-2000:])
    print(f"{model} after {requests} random shapes, {options or 'the default'} / by hand")
    for label, field in ("peak", "VmHWM"), ("at rest", "VmRSS"):
        ours, theirs = (int(re.findall(rf"{field}:\s*(\d+)", run.stdout)[0]) / 1024 for run in runs)
        print(f"  {label}: {ours:.0f} / {theirs:.0f} MiB = {ours / theirs:.2f}", flush=True)


def get(port: int, path: str) -> dict:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=LOAD_TIMEOUT) as answer:
        return json.load(answer)


def wait_for(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + LOAD_TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        try:
            get(port, "/usage")
        except OSError:
            time.sleep(0.2)
        else:
            return
    sys.exit("the server did not start")


def cost(port: int, clients: int, requests: int, batch: int) -> str:
    before = get(port, "/usage")
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(get, [port] * requests, [f"/infer?batch={batch}"] * requests))
    after = get(port, "/usage")
    faults, cpu = ((after[name] - before[name]) / requests for name in ("faults", "cpu"))
    return f"{faults:.0f} faults and {cpu * 1000:.0f} ms of CPU a request"


def serve(model: str, options: str, args: argparse.Namespace) -> str:
    """Describe one worker of one thread: with one client, with many, and at rest after them."""
    script = [str(Path(__file__).with_name("threaded_server.py")), model, str(args.port)]
    command = ["cpulaunch", "-q", "--threads", "1", *shlex.split(options), "--", *script]
    with subprocess.Popen(command) as server:
        try:
            wait_for(server, args.port)
            usual_batch = models.MODELS[model][1][0]
            cost(args.port, 1, 3, usual_batch)
            alone = cost(args.port, 1, IN_TURN, usual_batch)
            together = cost(args.port, args.clients, 2 * args.clients, args.batch)
            time.sleep(2)
            usage = get(args.port, "/usage")
        finally:
            server.terminate()
    memory = f"peak {usage['peak']:.0f} MiB, at rest {usage['now']:.0f} MiB"
    return f"    1 client: {alone}\n    {args.clients} clients: {together}\n    {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(REQUESTS)}")
    parser.add_argument("--also", action="append", default=[], metavar="OPTIONS", help="add cpulaunch with OPTIONS")
    parser.add_argument("--server", action="store_true", help="run the model in FastAPI's threads")
    parser.add_argument("--clients", type=int, default=24, help="concurrent clients, each of which sends 2 requests")
    parser.add_argument("--batch", type=int, default=2, help="the batch size of those requests")
    parser.add_argument("--port", type=int, default=16400)
    parser.add_argument("--by-hand", type=int, metavar="N", help="compare with pinning by hand, after N requests")
    args = parser.parse_args()
    for model in args.models or REQUESTS:
        if args.by_hand:
            for options in args.also or [""]:
                against_by_hand(model, args.by_hand, options)
            continue
        if args.server:
            print(f"{model} in a threaded server")
            for options in DEFAULT, KEEP, *args.also:
                print(f"  {options}\n{serve(model, options, args)}", flush=True)
            continue
        untouched = peak(model, DEFAULT)
        print(f"{model}: {untouched:.0f} MiB with glibc's defaults")
        for options in KEEP, *args.also:
            print(f"  {peak(model, options) / untouched:.2f}  {options}", flush=True)


if __name__ == "__main__":
    main()
