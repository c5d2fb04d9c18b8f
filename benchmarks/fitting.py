"""What watching memory costs a start, and whether `--ninstances auto` picks the count that survives load.

`counts` makes a memory cgroup below its own, so it needs root or a delegated cgroup.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

os.environ["TEST_PATIENCE"] = "120"
sys.path.append(str(Path(__file__).parents[1]))
from cpulaunch.host.cgroup import Cgroups
from cpulaunch.host.sysroot import Sysroot
from tests.support.running import Launch, free_ports

HERE = Path(__file__).parent
SERVER = sys.executable, "embed_server.py"
MOST_WORKERS = 8
# The launcher is told of eight cores, so that memory is the bound on a small machine too.
AUTO = f"""
from cpulaunch.__main__ import main
from cpulaunch.planning import auto_count
auto_count.with_most_workers = lambda machine, request: request._replace(ninstances={MOST_WORKERS})
main()
"""


@contextlib.contextmanager
def limited(mebibytes: int) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Yield the words that run a command under the limit, and the file that counts its kills."""
    folder = Path(Cgroups(Sysroot()).folders("memory")[0], f"fitting-{os.getpid()}")
    folder.mkdir()
    try:
        is_v2 = (folder / "memory.max").exists()
        (folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(str(mebibytes << 20))
        enter = "sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', str(folder)
        yield enter, folder / ("memory.events" if is_v2 else "memory.oom_control")
    finally:
        while (folder / "cgroup.procs").read_text():
            time.sleep(0.1)
        folder.rmdir()


def load(port: int, clients: int, seconds: float = 8) -> bool:
    """Send texts of up to 128 words, and return whether all were answered."""
    failures, end = [], time.monotonic() + seconds

    def ask(words: int) -> None:
        while time.monotonic() < end and not failures:
            words = (words * 5 + 17) % 128 + 1
            body, headers = json.dumps({"text": "core " * words}).encode(), {"Content-Type": "application/json"}
            try:
                urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/embed", body, headers)).read()
            except OSError as error:
                failures.append(error)

    threads = [threading.Thread(target=ask, args=(number,)) for number in range(clients)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return not failures


def survivors(limit: int, count: int | str) -> int:
    """Return how many workers serve after load, or 0 if the launch fails or one is killed."""
    port = free_ports()
    options = ("-n", count) if count == "auto" else ("-n", count, "--start", "in-turn")
    with limited(limit) as (enter, counters):
        arguments = "-c", AUTO, *options, "--listen", f"127.0.0.1:{port}", "--", *SERVER
        running = Launch(arguments, {"PORT": str(port)}, enter, sys.executable, cwd=HERE)
        with contextlib.closing(running):
            running.expect(r"(?:workers serve|worker serves|not fit|not even)")
            if running.status("--wait", 60 if "not fit" not in running.text else 0).returncode:
                return 0
            workers = len(json.loads(running.status("--json").stdout)["workers"])
            return workers if load(port, 2 * workers) and "oom_kill 0\n" in counters.read_text() else 0


def counts(_: argparse.Namespace) -> None:
    for limit in 450, 800, 1200:
        chosen = most = survivors(limit, "auto")
        while most < MOST_WORKERS and survivors(limit, most + 1):
            most += 1
        print(f"{limit} MiB: auto picks {chosen}, and {most} survive load", flush=True)


def seconds_until_all_serve(launcher: str, before: tuple[str, ...]) -> float:
    port, began = free_ports(), time.monotonic()
    running = Launch(("-n", 2, "--", *SERVER), {"PORT": str(port)}, before, launcher, cwd=HERE)
    with contextlib.closing(running):
        running.expect("all 2 workers serve")
        return time.monotonic() - began


def start(arguments: argparse.Namespace) -> None:
    arms = "cpulaunch", arguments.against
    with limited(2048) as (enter, _):
        for title, before in ("no limit", ()), ("a limit of 2 GiB", enter):
            ratios = []
            for turn in range(arguments.rounds + 1):
                seconds = {arm: seconds_until_all_serve(arm, before) for arm in sorted(arms, reverse=bool(turn % 2))}
                ratios.append(seconds[arms[0]] / seconds[arms[1]])
            low, median, high = statistics.quantiles(ratios[1:], n=4)
            print(f"until two MiniLM workers serve, {title}: {median:.2f} ({low:.2f}-{high:.2f})", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, counts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--against", required=True, help="the cpulaunch program of a release that reads no memory")
    parser.add_argument("--rounds", type=int, default=16)
    parsed = parser.parse_args()
    subprocess.run([sys.executable, "-c", "import embed_server"], cwd=HERE, check=True)  # Downloads the model.
    for name in parsed.only or parts:
        parts[name](parsed)
