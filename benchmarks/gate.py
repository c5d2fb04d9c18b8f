"""Try the step of examples/nightly.yml in a fresh repository with an installable package.

Unchanged nights must pass. A commit that is 20% slower must fail, and so must one that doubles the p95 at the same
throughput. Three commits that are each 7% slower must fail by the third night.
Run `benchmarks/run gate` on a quiet machine.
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
import hashlib, time
def answer(number):
    {statement}
"""
COMPUTES = 'hashlib.pbkdf2_hmac("sha256", b"a", b"b", int(10_000 * {cost}))'
SLEEPS = "time.sleep(0.01 * {cost})"
WORK = """
import time, model
latencies, began = [], time.perf_counter()
while (now := time.perf_counter()) < began + {seconds}:
    model.answer(len(latencies))
    latencies.append(time.perf_counter() - now)
p95 = sorted(latencies)[len(latencies) * 95 // 100]
print(f"{{len(latencies) / (now - began):.1f}} requests/s, p95 {{1000 * p95:.3f}} ms")
"""
CHANGES = {
    "20% slower": ["1.2"],
    "p95 doubled": ["(2 if number % 10 == 0 else 8 / 9)"],
    "each 7% slower": ["1.07", "1.07**2", "1.07**3"],
}


def commit(folder: Path, statement: str) -> None:
    (folder / "src/model.py").write_text(MODEL.format(statement=statement))
    author = "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"
    for words in ("add", "src", "pyproject.toml", "work.py"), (*author, "commit", "--allow-empty", "-m", statement):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def night(folder: Path) -> tuple[int, str]:
    """Run the step, and return its status and its verdict."""
    step = textwrap.dedent(TEMPLATE.read_text().partition("- run: |\n")[2])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environ = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": os.devnull}
    result = subprocess.run(["bash", "-ec", step], cwd=folder, env=environ, capture_output=True, text=True)
    verdict = re.search(r"^(?:regression|no regression|not shown|no verdict|passed).*", result.stdout, re.MULTILINE)
    if not verdict:
        sys.exit(f"{result.stderr}the step itself failed, with status {result.returncode}")
    return result.returncode, f"{verdict[0]} ({re.findall(r'[0-9]+ rounds', result.stdout)[0]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=20, help="unchanged ones (default 20)")
    parser.add_argument("--tries", type=int, default=3, help="of each bad commit (default 3)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of requests in a trial (default 0.5)")
    parser.add_argument("--sleep", action="store_true", help="workers sleep, so that a busy machine matters less")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.monotonic()
        (folder / "src").mkdir()
        (folder / "pyproject.toml").write_text(PROJECT)
        (folder / "work.py").write_text(WORK.format(seconds=args.seconds))
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        series = {"unchanged": ["1"] * args.nights}
        for number in range(1, args.tries + 1):
            series |= {f"{label}, try {number}": costs for label, costs in CHANGES.items()}
        outcomes, reference = {}, ""
        for label, costs in {"first": ["1"], **series}.items():
            outcomes[label] = f"{len(costs)} of {len(costs)} nights passed"
            for number, cost in enumerate(costs, 1):
                commit(folder, (SLEEPS if args.sleep else COMPUTES).format(cost=cost))
                status, verdict = night(folder)
                print(f"{time.monotonic() - began:4.0f} s  {label:24} status {status}  {verdict}", flush=True)
                if status:
                    outcomes[label] = f"night {number} had status {status}"
                    break
            reference = reference or (folder / ".passed").read_text()
            (folder / ".passed").write_text(reference)  # Each series starts from the first commit.
    for label, outcome in outcomes.items():
        print(f"{label}: {outcome}")


if __name__ == "__main__":
    main()
