"""What `--mirror` gains, on a machine with several NUMA nodes: one worker a node, with and without it.

The measure is the workers' sum: gigabytes of weights a second, or with --model, tokens a second.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cpulaunch.host.machine import read_machine

# A vector times a matrix reads each weight once, as a language model does for each token.
STREAMING = """
import sys, time, numpy
weights = numpy.load(sys.argv[1], mmap_mode="r")
vector, passes = numpy.ones(weights.shape[1], "float32"), 0
weights @ vector
began = time.monotonic()
while time.monotonic() < began + float(sys.argv[2]):
    weights @ vector
    passes += 1
print("speed", passes * weights.nbytes / 1e9 / (time.monotonic() - began))
"""
WIDTH = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file for llama-bench; by default numpy reads random weights")
    parser.add_argument("--mebibytes", type=int, default=2048, help="of random weights, far more than the L3 cache")
    parser.add_argument("--seconds", default="5", help="of a trial with numpy")
    parser.add_argument("--rounds", default="6")
    args = parser.parse_args()
    machine = read_machine()
    nodes = [node for node, cpus in (machine.nodes or {}).items() if cpus & machine.allowed]
    if len(nodes) < 2:
        parser.error("this process has one NUMA node, where --mirror does nothing")
    with tempfile.TemporaryDirectory() as folder:
        if weights := args.model:
            metric = r'"avg_ts": ([\d.]+)'
            command = "llama-bench", "-m", weights, "-p", "0", "-n", "64", "-t", "{threads}", "-o", "json"
        else:
            weights, metric = Path(folder, "weights.npy"), r"speed ([\d.]+)"
            np.save(weights, np.random.default_rng(0).random(((args.mebibytes << 18) // WIDTH, WIDTH), np.float32))
            command = sys.executable, "-c", STREAMING, weights, args.seconds
        options = (
            "-n",
            str(len(nodes)),
            "--expand",
            "--rounds",
            args.rounds,
            "--metric",
            metric,
            "--arms",
            "pinned,mirrored",
        )
        mirrored = "--arm", f"mirrored=--mirror {shlex.quote(str(weights))}"
        sys.exit(subprocess.call(["cpulaunch", "bench", *options, *mirrored, "--", *command]))


if __name__ == "__main__":
    main()
