"""Check the estimates of `tune --rate` against larger launches that are really measured.

`mocks` estimates from one and from two sleeping workers, for answers from 3 to 12, and takes about 10 minutes.
`minilm` estimates the capacity of two cores from one, and takes about 4 minutes on a quiet machine.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from bisect import bisect_left
from pathlib import Path
from statistics import geometric_mean

from capacity import ROOT, TEXT, free_ports, measured

import cpulaunch
from cpulaunch.bench.tune import queueing

TWO_CORES = ",".join(str(worker.cpus) for worker in cpulaunch.plan(2, ncores_per_instance=1).workers)
MOCK = sys.executable, ROOT / "tests/support/queue_server.py", 0, 0.025
MOCK_LOAD = "--request", "GET /", "--max-latency", "150ms"


def one_and_two_workers(*words: object) -> dict[int, dict]:
    """Return a sample of one worker and one of two. A rate that is out of reach makes `tune` measure both."""
    options = "--rate", 2000, "--ncores-per-instance", 1, "--core-list", TWO_CORES, "--rounds", 1
    found = measured("tune", free_ports(), *options, *words, quiet=True)
    return {len(arm["plan"]["workers"]): arm["samples"][0] for arm in found["explored"]}


def model(workers: int, sample: dict) -> queueing.Model:
    return queueing.fitted(workers, sample["capacity"], sample["throughput"], sample["percentile"])


def mocks(_: argparse.Namespace) -> None:
    samples = one_and_two_workers(*MOCK_LOAD, "--budget", 600, "--", *MOCK)
    for workers, sample in samples.items():
        print(f"{workers} x 1: {sample['capacity']:.1f} requests/s at p{sample['percentile']}", flush=True)
    below, worst = samples[2]["capacity"], 0
    for workers in range(3, 13):
        options = "-n", workers, "--arms", "pinned", "--rounds", 1, *MOCK_LOAD
        capacity = measured("bench", free_ports(), *options, "--", *MOCK, quiet=True)["capacity"]
        rate = (below + capacity) / 2  # This many workers hold it, and one fewer does not.
        estimates = [model(count, sample).workers_for(rate) for count, sample in samples.items()]
        below, worst = capacity, max(worst, *(abs(estimate - workers) for estimate in estimates))
        print(f"{workers} workers hold {capacity:.1f}; for {rate:.1f}, from one and two: {estimates}", flush=True)
    print(f"the largest error is {worst}")


def minilm(args: argparse.Namespace) -> None:
    dice, words, ratios = random.Random(1), TEXT.split(), []
    with tempfile.TemporaryDirectory() as folder:
        bodies = Path(folder, "texts.jsonl")
        texts = (" ".join(dice.choices(words, k=dice.randint(8, 32))) for _ in range(20_000))
        bodies.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        load = "--request", "POST /embed", "--bodies", bodies, "--max-latency", "200ms", "--budget", args.budget
        for _ in range(args.turns):
            samples = one_and_two_workers(*load, "--", "python", ROOT / "benchmarks/embed_server.py")
            from_one = model(1, samples[1])
            estimate = bisect_left(range(1, 10_000), True, key=lambda rate, fit=from_one: not fit.holds(2, rate))
            one, two = samples[1]["capacity"], samples[2]["capacity"]
            ratios.append(estimate / two)
            print(f"one core holds {one:.1f}; two hold {two:.1f}, estimated {estimate} ({ratios[-1]:.2f})", flush=True)
    print(f"the estimate is {geometric_mean(ratios):.2f} times the measured capacity")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mocks, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--turns", type=int, default=4, help="of MiniLM on one core and then on two (default 4)")
    parser.add_argument("--budget", type=float, default=240, help="of each turn, which uses a quarter (default 240)")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in args.only or parts:
        parts[name](args)
