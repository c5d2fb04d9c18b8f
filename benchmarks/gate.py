"""Try the nightly workflow's own steps on real MiniLM: unchanged they must pass, and with the work doubled, fail.

Run `benchmarks/run gate`, or this file with any Python that has cpulaunch, onnxruntime and huggingface_hub. It needs a
quiet machine. It exits 1 after a false alarm or a miss.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STEPS = {"baseline": "Compare with earlier nights", "against": "Compare with the old version"}
REQUEST = "return lambda: model(*shape)"
DOUBLED = "return lambda: (model(*shape), model(*shape))"


def script_of(step: str) -> str:
    workflow = (ROOT / ".github/workflows/nightly.yml").read_text()
    found = re.search(rf"- name: {step}\n(?: +if: .*\n)? +run: \|\n((?: {{10}}.*\n)+)", workflow)
    if not found:
        sys.exit(f"the nightly workflow has no step named {step!r}; correct STEPS")
    return textwrap.dedent(found[1])


def check_out(folder: Path, doubled: bool = False) -> None:
    source = (ROOT / "benchmarks/models.py").read_text()
    if REQUEST not in source:
        sys.exit(f"benchmarks/models.py no longer holds {REQUEST!r}; correct REQUEST")
    (folder / "benchmarks").mkdir(parents=True, exist_ok=True)
    (folder / "benchmarks/models.py").write_text(source.replace(REQUEST, DOUBLED) if doubled else source)


def night(method: str, label: str, folder: Path, seconds: float) -> tuple[bool, str]:
    """Run one step, and return whether it failed and its verdict."""
    reports = folder / f"{method}-{label}"
    environ = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TRIAL_SECONDS": f"{seconds:g}",
        "GITHUB_STEP_SUMMARY": f"{reports}.md",
    }
    command = ["bash", "-ec", script_of(STEPS[method])]
    result = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    verdicts = re.findall(r"^(?:regression|no regression|not compared).*", result.stdout, re.MULTILINE)
    if result.returncode and not (result.returncode == 1 and verdicts):
        sys.exit(f"{result.stderr}the step itself failed, with status {result.returncode}")
    shutil.copytree(folder / "results", reports)
    if result.returncode and method == "baseline":
        # The workflow caches only a night that passed.
        (folder / "results/baseline.json").replace(folder / "results/bench.json")
    return bool(result.returncode), verdicts[0] if verdicts else "the first baseline"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=5, help="how many unchanged comparisons (default 5)")
    parser.add_argument("--seconds", type=float, default=1, help="of requests in a trial (default 1; the nightly: 3)")
    parser.add_argument("--method", choices=STEPS, help="only this one")
    args = parser.parse_args()
    methods = [args.method] if args.method else list(STEPS)
    folder = Path(tempfile.mkdtemp(prefix="cpulaunch-gate-"))
    print(f"the reports go to {folder}", flush=True)
    check_out(folder / "old")
    runs = [("baseline", "first")] if "baseline" in methods else []
    for label in [*(f"unchanged-{number + 1}" for number in range(args.nights)), "doubled"]:
        runs += [(method, label) for method in methods]

    began, wrong = time.monotonic(), 0
    for method, label in runs:
        doubled = label == "doubled"
        check_out(folder, doubled)
        failed, verdict = night(method, label, folder, args.seconds)
        outcome = "right"
        if failed != doubled:
            outcome = "FALSE ALARM" if failed else "MISSED"
            wrong += 1
        print(f"{time.monotonic() - began:4.0f} s  {method:8}  {label:11}  {outcome:11}  {verdict}", flush=True)
    print(f"{wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
