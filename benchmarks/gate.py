"""Try the step of examples/nightly.yml in a fresh repository with an installable package.

Unchanged nights must pass. A commit that is 20% slower must fail, and so must one that doubles the p95 at the same
throughput. Run `benchmarks/run gate` on a quiet machine.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

TEMPLATE = Path(__file__).resolve().parents[1] / "examples/nightly.yml"
PROJECT = """
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
[project]
name = "model"
version = "1"
description = "A stand-in that computes"
"""
MODEL = """
import hashlib
def answer(number):
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", int(10_000 * {cost}))
"""
WORK = """
import time, model
latencies, began = [], time.perf_counter()
while (now := time.perf_counter()) < began + {seconds}:
    model.answer(len(latencies))
    latencies.append(time.perf_counter() - now)
p95 = sorted(latencies)[len(latencies) * 95 // 100]
print(f"{{len(latencies) / (now - began):.1f}} requests/s, p95 {{1000 * p95:.3f}} ms")
"""
CHANGES = {"20% slower": "1.2", "p95 doubled": "(2 if number % 10 == 0 else 8 / 9)"}


def commit(folder: Path, cost: str) -> None:
    (folder / "src/model.py").write_text(MODEL.format(cost=cost))
    author = "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"
    for words in ("add", "src", "pyproject.toml", "work.py"), (*author, "commit", "--allow-empty", "-m", cost):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def night(folder: Path) -> tuple[int, str]:
    """Run the step, and return its status and its verdict."""
    step = textwrap.dedent(TEMPLATE.read_text().partition("- run: |\n")[2])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environ = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": os.devnull}
    result = subprocess.run(["bash", "-ec", step], cwd=folder, env=environ, capture_output=True, text=True)
    verdict = re.search(r"^(?:regression|no regression|no verdict|passed).*", result.stdout, re.MULTILINE)
    if not verdict:
        sys.exit(f"{result.stderr}the step itself failed, with status {result.returncode}")
    return result.returncode, f"{verdict[0]} ({re.findall(r'[0-9]+ rounds', result.stdout)[0]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=20, help="unchanged ones (default 20)")
    parser.add_argument("--tries", type=int, default=3, help="of each bad commit (default 3)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of requests in a trial (default 0.5)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.monotonic()
        (folder / "src").mkdir()
        (folder / "pyproject.toml").write_text(PROJECT)
        (folder / "work.py").write_text(WORK.format(seconds=args.seconds))
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        runs = [("first", "1"), *[("unchanged", "1")] * args.nights, *list(CHANGES.items()) * args.tries]
        passed = dict.fromkeys(dict(runs), 0)
        for label, cost in runs:
            commit(folder, cost)
            last_good = (folder / ".passed").read_text() if label in CHANGES else None
            status, verdict = night(folder)
            if last_good:
                (folder / ".passed").write_text(last_good)
            passed[label] += not status
            print(f"{time.monotonic() - began:4.0f} s  {label:12} status {status}  {verdict}", flush=True)
    for label, count in passed.items():
        print(f"{label}: {count} of {sum(label == other for other, _ in runs)} passed")


if __name__ == "__main__":
    main()
