"""Two real models in two launches of one core each: side by side, and on the same core as they would be without claims.

All four launches stay loaded, and the two pairs take turns in shuffled order.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

MODELS = "minilm-onnx", "minilm-torch"
TURN_TAKER = """
import os, sys, models
request = models.load(sys.argv[1])
print(*os.sched_getaffinity(0), flush=True)
for seconds in sys.stdin:
    taken = models.latencies(request, float(seconds))
    print(len(taken) / sum(taken), flush=True)
"""


def start_pair(stack: contextlib.ExitStack, *options: str) -> list[subprocess.Popen]:
    launcher = "cpulaunch", "-q", "-n", "1", "--ncores-per-instance", "1", *options, "--"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parent}
    pair = [subprocess.Popen([*launcher, sys.executable, "-c", TURN_TAKER, model], **pipes) for model in MODELS]
    for process in pair:
        stack.enter_context(process)
    print("a pair on CPUs", " and ".join(process.stdout.readline().strip() for process in pair))
    return pair


def speeds(pair: list[subprocess.Popen], seconds: float) -> list[float]:
    for process in pair:
        print(seconds, file=process.stdin, flush=True)
    return [float(process.stdout.readline()) for process in pair]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=1.5, help="of one turn")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        # A launch that names its cores plans as if it were alone.
        pairs = start_pair(stack), start_pair(stack, "--core-list", str(min(os.sched_getaffinity(0))))
        rounds = []
        for _ in range(args.rounds):
            measured = {index: speeds(pairs[index], args.seconds) for index in random.sample([0, 1], 2)}
            apart, together = measured[0], measured[1]
            rounds.append([sum(apart) / sum(together), *(a / b for a, b in zip(apart, together, strict=True))])
    for name, ratios in zip(("total", *MODELS), zip(*rounds, strict=True), strict=True):
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(f"{name}: {middle:.2f} ({low:.2f}-{high:.2f}) times the requests a second")


if __name__ == "__main__":
    main()
