"""Check the estimates of `tune --rate` against larger launches that are really measured.

`mocks` estimates from one and from two sleeping workers, for answers from 3 to 12, and takes about 15 minutes.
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

TWO_CORES = [min(worker.cpus) for worker in cpulaunch.plan(2, ncores_per_instance=1).workers]
MOCK = sys.executable, ROOT / "tests/support/queue_server.py", 0, 0.025
MOCK_LOAD = "--request", "GET /", "--max-latency", "150ms"


def samples_on(cpus: list[int], *words: object) -> dict[int, dict]:
    """Return a sample for each count of workers, as on a machine that has only these CPUs.

    A rate that is out of reach makes `tune` measure one worker, and then as many as there are CPUs.
    """
    os.sched_setaffinity(0, cpus)
    options = "--rate", 2000, "--ncores-per-instance", 1, "--rounds", 1
    found = measured("tune", free_ports(), *options, *words, quiet=True)
    return {len(arm["plan"]["workers"]): arm["samples"][0] for arm in found["explored"]}


def model(workers: int, sample: dict) -> queueing.Model:
    return queueing.fitted(workers, sample["capacity"], sample["throughput"], sample["percentile"])


def mocks(_: argparse.Namespace) -> None:
    samples = samples_on(TWO_CORES, *MOCK_LOAD, "--budget", 600, "--", *MOCK)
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
    dice = random.Random(1)
    ratios = {"a machine of one core": [], "one core with the client on another": []}
    with tempfile.TemporaryDirectory() as folder:
        bodies = Path(folder, "texts.jsonl")
        texts = (" ".join(dice.choices(TEXT.split(), k=dice.randint(8, 32))) for _ in range(20_000))
        bodies.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        load = "--request", "POST /embed", "--bodies", bodies, "--max-latency", "200ms", "--budget", args.budget
        words = *load, "--", "python", ROOT / "benchmarks/embed_server.py"
        for _ in range(args.turns):
            alone, both = samples_on(TWO_CORES[:1], *words)[1], samples_on(TWO_CORES, *words)
            two = both[2]["capacity"]
            for case, sample in zip(ratios, (alone, both[1]), strict=True):
                fit = model(1, sample)
                estimate = bisect_left(range(1, 10_000), True, key=lambda rate, fit=fit: not fit.holds(2, rate))
                ratios[case].append(estimate / two)
                print(f"{case} holds {sample['capacity']:.1f}; two hold {two:.1f}, estimated {estimate}", flush=True)
    for case, values in ratios.items():
        print(f"from {case}, the estimate is {geometric_mean(values):.2f} times the measured capacity")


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
