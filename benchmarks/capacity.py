"""Hold the built-in client's capacity against simulations of the same queues, and time `tune` on real MiniLM."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cpulaunch
from cpulaunch.planning.variables import THREAD_VARIABLES

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.bench.load.queues import Queue  # noqa: E402
from tests.support.running import free_ports  # noqa: E402

# The workers, the service time and the limit, in seconds.
MOCKS = (1, 0.010, 0.2), (2, 0.015, 0.2), (2, 0.020, 0.1), (4, 0.040, 0.3)
TEXT = "A launcher gives each worker cores of its own, and as many threads as it has cores."


def measured(verb: str, port: int, *words: object, quiet: bool = False) -> dict:
    with tempfile.NamedTemporaryFile() as result:
        options = "--listen", f"127.0.0.1:{port}", "--json", result.name
        environ = os.environ | {"PORT": str(port)}
        subprocess.run(["cpulaunch", verb, *options, *map(str, words)], env=environ, check=True, capture_output=quiet)
        return json.loads(Path(result.name).read_text())


def mocks() -> None:
    """One trial each. A mock sleeps, and takes a little longer than it is told to, which counts against us."""
    for workers, seconds, limit in MOCKS:
        options = "-n", workers, "--arms", "pinned", "--rounds", 1, "--request", "GET /", "--max-latency", f"{limit}s"
        server = sys.executable, ROOT / "tests/support/queue_server.py", 0, seconds
        found = measured("bench", free_ports(), *options, "--", *server, quiet=True)
        queue = Queue(seconds, workers, picks_least_busy=True)
        truth, (low, high) = queue.capacity(limit, 200_000), found["capacity_interval"]
        figures = f"{found['capacity']:.1f} ({low:.1f}-{high:.1f}), simulated {truth:.1f}"
        print(
            f"{workers} x {seconds:g} s, p99 {limit:g} s: {figures}, ratio {found['capacity'] / truth:.2f}", flush=True
        )


def minilm() -> None:
    with tempfile.TemporaryDirectory() as folder:
        body, began = Path(folder, "one.json"), time.monotonic()
        body.write_text(json.dumps({"text": TEXT}))
        options = "--request", "POST /embed", "--body", body, "--max-latency", "200ms", "--svg", "capacity.svg"
        measured("tune", free_ports(), *options, "--", "python", ROOT / "benchmarks/embed_server.py")
        print(f"it took {time.monotonic() - began:.0f} s, and its chart is capacity.svg")


def gunicorn(*extra: str) -> None:
    """Compare the capacity of MiniLM on torch behind FastAPI with that under gunicorn and taskset."""
    port, cpus = free_ports(), ",".join(str(worker.cpus) for worker in cpulaunch.plan(2).workers)
    server = (
        f"gunicorn --log-level warning -k asgi -t 0 --chdir {ROOT / 'benchmarks'} -b 127.0.0.1:{port} torch_server:app"
    )
    threads = cpulaunch.plan(2).workers[0].threads
    by_hand = f"env {' '.join(f'{name}={threads}' for name in THREAD_VARIABLES)} taskset -c {cpus} {server} -w 2"
    options = "-n", 2, "--request", "GET /embed", "--max-latency", "300ms", "--rounds", 3, *extra
    measured("bench", port, *options, "--peer", f"taskset={by_hand}", "--arms", "taskset,pinned", "--", *server.split())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mocks, minilm, gunicorn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--bench", default="", metavar="OPTIONS", help="more options for the bench of gunicorn")
    args = parser.parse_args()
    parts["gunicorn"] = partial(gunicorn, *shlex.split(args.bench))
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in args.only or parts:
        parts[name]()
