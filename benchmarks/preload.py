"""What `--preload` saves four workers of a real model behind FastAPI, and what it costs them in speed.

Memory is the proportional set size of the whole process tree. For that the arms run one at a time, since two would
share their libraries' pages. For throughput two arms stay loaded, and take short turns.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

os.environ["TEST_PATIENCE"] = "600"
sys.path.append(str(Path(__file__).parents[1]))
import models

from cpulaunch.planning.variables import THREAD_VARIABLES
from tests.support.load import Load
from tests.support.running import UNPRIVILEGED, Launch, free_ports

APP = """
import contextlib, os
from fastapi import FastAPI
{imports}
import models

loader, (_, size), _ = models.MODELS["{model}"]
model = loader()

@contextlib.asynccontextmanager
async def lifespan(_):
    os.write(1, b"loaded in %d\\n" % os.getpid())
    yield

app = FastAPI(lifespan=lifespan)

@app.get("/")
async def infer():
    model(1, size)
    return dict(pid=os.getpid())
"""
IMPORTS = {
    "minilm-torch": "import torch\nfrom transformers import AutoModel",
    "minilm-onnx": "import numpy, onnxruntime",
    "resnet-torch": "import torch\nfrom transformers import AutoModelForImageClassification",
}
UVICORN = "uvicorn --log-level warning --port {port} app:app"
LAUNCHER = "cpulaunch -q --threads 1 --restart on-failure"
ONE, ORDINARY, PRELOAD, COLD = "one worker", "four workers", "--preload", "--preload, empty cache"
ARMS = {
    ONE: f"{LAUNCHER} -n 1 -- {UVICORN}",
    ORDINARY: f"{LAUNCHER} -n 4 -- {UVICORN}",
    COLD: f"{LAUNCHER} -n 4 --preload --listen 127.0.0.1:{{port}} -- {UVICORN}",
    PRELOAD: f"{LAUNCHER} -n 4 --preload --listen 127.0.0.1:{{port}} -- {UVICORN}",
    "gunicorn --preload": "gunicorn --log-level warning --preload -w 4 -k asgi -t 0 -b 127.0.0.1:{port} app:app",
    # The timeout must cover a load. uvicorn also waits that long when it pings a worker that is being killed.
    "uvicorn --workers": f"{UVICORN} --workers 4 --timeout-worker-healthcheck 60",
}
FIRST_REQUESTS = 20  # for each worker
CLIENTS = 8


class Server(Launch):
    def __init__(self, arm: str, folder: Path, port: int) -> None:
        self.port, self.workers = port, 1 if arm == ONE else 4
        program, *arguments = ARMS[arm].format(port=port).split()
        cache = tempfile.mkdtemp(dir=folder) if arm == COLD else str(folder / "cache")
        env = {"PYTHONPATH": str(Path(__file__).parent), "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": cache}
        env["HF_HOME"] = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
        if program != "cpulaunch":
            env |= dict.fromkeys(THREAD_VARIABLES, "1")
        super().__init__(arguments, env=env, before=UNPRIVILEGED, program=program, cwd=folder)

    def loaded(self, count: int) -> list[int]:
        return list(map(int, self.expect(r"loaded in (\d+)\n", count)))

    def tree(self) -> list[psutil.Process]:
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:4]) for member in self.tree())

    def mebibytes(self) -> float:
        total = 0
        for member in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):  # A helper of the launcher may end at any time.
                total += member.memory_full_info().pss
        return total / 2**20

    def serve(self, each: int) -> None:
        with Load(self.port, clients=CLIENTS) as load:
            load.wait_for_answers(each * self.workers)

    def requests_a_second(self, seconds: float) -> float:
        """Leave out the start and the end, when some workers have no client."""
        with Load(self.port, clients=3 * CLIENTS) as load:
            load.wait_for_answers(self.workers)
            began, before = time.monotonic(), sum(list(load.served.values()))
            time.sleep(seconds)
            return (sum(list(load.served.values())) - before) / (time.monotonic() - began)


def footprint(arm: str, folder: Path, port: int, requests: int) -> dict[str, float]:
    with contextlib.closing(Server(arm, folder, port)) as server:
        pids = server.loaded(server.workers)
        figures = {"CPU s to start": server.cpu_seconds()}
        server.serve(FIRST_REQUESTS)
        figures["MiB"] = server.mebibytes()
        if requests and arm != COLD:
            server.serve(requests // 4)
            figures["MiB later"] = server.mebibytes()
        began = time.monotonic()
        psutil.Process(pids[0]).kill()
        server.loaded(server.workers + 1)
        figures["s from a crash"] = time.monotonic() - began
    return figures


def throughput_ratios(folder: Path, port: int, rounds: int, seconds: float) -> list[float]:
    with contextlib.ExitStack() as running:
        servers = {}
        for arm in PRELOAD, ORDINARY:
            servers[arm] = running.enter_context(contextlib.closing(Server(arm, folder, port + len(servers))))
            servers[arm].loaded(4)
            servers[arm].serve(FIRST_REQUESTS)
        ratios = []
        for _ in range(rounds):
            speeds = {arm: servers[arm].requests_a_second(seconds) for arm in random.sample(list(servers), 2)}
            ratios.append(speeds[PRELOAD] / speeds[ORDINARY])
    return ratios


def compare(model: str, folder: Path, args: argparse.Namespace) -> None:
    (folder / "app.py").write_text(APP.format(imports=IMPORTS[model], model=model))
    port = free_ports(2)
    footprint(PRELOAD, folder, port, 0)  # Warms the caches.
    arms = [] if args.speed_only else [ONE, COLD, PRELOAD] if args.memory_only else list(ARMS)
    runs: dict[str, dict[str, list[float]]] = {arm: defaultdict(list) for arm in arms}
    ratios = []
    for repeat in range(args.repeats):
        for arm in runs:
            for name, value in footprint(arm, folder, port, 0 if repeat else args.requests).items():
                runs[arm][name].append(value)
        if not args.memory_only:
            ratios += throughput_ratios(folder, port, args.rounds, args.seconds)
    print(model)
    for arm, figures in runs.items():
        medians = {name: statistics.median(values) for name, values in figures.items()}
        cells = [
            f"{value:.1f} {name} ({value / statistics.median(runs[ONE][name]):.2f})" for name, value in medians.items()
        ]
        print(f"  {arm}: {', '.join(cells)}")
    if args.memory_only:
        return
    low, middle, high = statistics.quantiles(ratios, n=4)
    print(f"  throughput of --preload, divided by that without: {middle:.2f} ({low:.2f}-{high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(IMPORTS)}")
    parser.add_argument("--repeats", type=int, default=2, help="launches of each arm")
    parser.add_argument("--requests", type=int, default=2000, help="before memory is read again, in the first launch")
    parser.add_argument("--rounds", type=int, default=12, help="of throughput, in each launch")
    parser.add_argument("--seconds", type=float, default=1, help="of one turn")
    parser.add_argument("--speed-only", action="store_true", help="leave out memory and start-up")
    parser.add_argument("--memory-only", action="store_true", help="leave out throughput, and the other tools")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for model in args.models or IMPORTS:
        # Fetches the model, in a process that is gone before any memory is read.
        subprocess.run([sys.executable, models.__file__, model, "--seconds", "0"], check=True, capture_output=True)
        # Beside the benchmark, since /tmp may be in memory.
        with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
            compare(model, Path(folder), args)


if __name__ == "__main__":
    main()
