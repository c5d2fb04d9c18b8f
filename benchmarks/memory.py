"""Peak memory of each allocator on a long run with varying input shapes, as a ratio to glibc's defaults."""

import argparse
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

REQUESTS = {"minilm-onnx": 300, "minilm-torch": 200, "resnet-torch": 100}


def peak(model: str, options: str) -> float:
    """Return the mean peak of two workers, in MiB."""
    script = [str(Path(__file__).with_name("models.py")), model, "--varied", str(REQUESTS[model])]
    command = [sys.executable, "-m", "cpulaunch", "-n", "2", "--prefix", *shlex.split(options), "--", *script]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr[-2000:])
    return statistics.mean(int(size) / 1024 for size in re.findall(r"VmHWM:\s*(\d+)", run.stdout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(REQUESTS)}")
    parser.add_argument("--also", action="append", default=[], metavar="OPTIONS", help="add cpulaunch with OPTIONS")
    args = parser.parse_args()
    for model in args.models or REQUESTS:
        untouched = peak(model, "--memory-allocator default")
        print(f"{model}: {untouched:.0f} MiB with glibc's defaults")
        for options in "--memory-allocator auto", *args.also:
            print(f"  {peak(model, options) / untouched:.2f}  {options}", flush=True)
