"""The slowest answer during a reload against the usual p99, for a model that loads on first use."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from tests.support.releasing import Clients, reload, serving  # noqa: E402
from tests.support.running import Launch, free_ports  # noqa: E402

LIMIT = 3.0
SENTENCE = "A launcher gives each worker cores of its own, and as many threads as it has cores. "


def measure(name: str, sign: tuple[object, ...], body: str, seconds: float) -> float:
    """Print one row, and return the slowest answer during two reloads over the p99 before them."""
    port = free_ports()
    command = "-n", 2, *sign, "--", sys.executable, ROOT / "benchmarks/embed_server.py"
    with closing(Launch(command, env={"PORT": str(port), "LAZY": "1"})) as running:
        serving(running, 120)
        with Clients(port, "POST", "/embed", body, pause=0.03) as clients:
            clients.next_answers(100)  # Each worker has loaded by then.
            first = len(clients.latencies)
            time.sleep(seconds)
            usual = sorted(clients.latencies[first:])
            for _ in range(2):
                result = reload(running)
                assert result.returncode == 0, result.stderr
                clients.next_answers(30)
        slowest, p99 = max(clients.latencies[first + len(usual) :]), usual[len(usual) * 99 // 100]
    failed = clients.outcomes.total() - clients.outcomes[200]
    print(f"| `{name}` | {1000 * p99:.0f} ms | {1000 * slowest:.0f} ms | {slowest / p99:.1f} | {failed} |", flush=True)
    return float("inf") if failed else slowest / p99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for which the usual p99 is measured")
    seconds, body = parser.parse_args().seconds, json.dumps({"text": 6 * SENTENCE})
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    print("| A worker serves by | Usual p99 | Slowest in a reload | Ratio | Failed |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.json").write_text(body)
        measure("--health", ("--health", "/health"), body, seconds)
        ratio = measure("--request", ("--request", "POST /embed", "--body", Path(folder, "one.json")), body, seconds)
    print(f"With --request the ratio is {'within' if ratio <= LIMIT else 'above'} the limit of {LIMIT:g}.")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
