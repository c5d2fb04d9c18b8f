"""What the launcher itself costs: start-up, planning, the hook, and the supervisor at rest and under strain."""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import cpulaunch
from cpulaunch.hook import protocol
from cpulaunch.jobs.python_hook import HOOK_FOLDER
from cpulaunch.planning.variables import THREADS

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import machines
from tests.support.running import CPULAUNCH, SERVE, Launch, alive, free_ports

WATCHED_SECONDS = 20
START_UP_LIMIT = 3  # times as long as `python -c "import click"`


def interleaved(arms: list[Callable[[], object]], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in arms]
    for turn in range(rounds + 1):
        for index in sorted(range(len(arms)), reverse=bool(turn % 2)):
            began = time.perf_counter()
            arms[index]()
            times[index].append(time.perf_counter() - began)
    return [one[1:] for one in times]


def quartiles(values: list[float]) -> str:
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*statistics.quantiles(values, n=4))


def command(*words: str) -> Callable[[], object]:
    return lambda: subprocess.run(words, check=True, stderr=subprocess.DEVNULL)


def start_up() -> None:
    arms = [command(CPULAUNCH, "-n", "2", "--", "true"), command(sys.executable, "-c", "import click")]
    ours, click = interleaved(arms, 100)
    ratios = [a / b for a, b in zip(ours, click, strict=True)]
    print(f"two workers of true: {statistics.median(ours) * 1000:.0f} ms, {quartiles(ratios)} x importing click")
    print(
        f"that is {'over' if statistics.median(ratios) > START_UP_LIMIT else 'within'} the limit of {START_UP_LIMIT} x"
    )


def planning() -> None:
    with tempfile.TemporaryDirectory() as folder:
        arms = []
        for cpus in 100, 1024:
            root = machines.write(Path(folder, str(cpus)), machines.files(machines.machine((cpus // 4,) * 2, l3=8)))
            arms.append(lambda root=root, cpus=cpus: cpulaunch.plan(cpus // 8, sysroot=root))
        small, large = interleaved(arms, 30)
    ratios = [b / a for a, b in zip(small, large, strict=True)]
    print(f"reading and planning 1,024 CPUs: {statistics.median(large) * 1000:.0f} ms, {quartiles(ratios)} x 100 CPUs")


def hook() -> None:
    """Compare with an empty sitecustomize, because the first file that Python compiles also starts its compiler."""
    settings = protocol.Settings(followers={"MKL_NUM_THREADS": "1"}, launcher="a", secret="b")
    with tempfile.TemporaryDirectory() as copy, tempfile.TemporaryDirectory() as empty:
        package = Path(HOOK_FOLDER).parent
        shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        ours = str(Path(copy, Path(HOOK_FOLDER).name))
        Path(empty, "sitecustomize.py").touch()
        for name, no_bytecode in ("compiled at each start", "1"), ("with bytecode", ""):
            env = {THREADS: "1", protocol.VARIABLE: settings.encode(), "PYTHONDONTWRITEBYTECODE": no_bytecode}
            costs = [import_time(PYTHONPATH=ours, **env) - import_time(PYTHONPATH=empty, **env) for _ in range(100)]
            print(f"the hook, {name}: {quartiles(costs)} ms")


def import_time(**env: str) -> float:
    """Return the milliseconds that Python spends on sitecustomize. Timing the whole start would drown them in noise."""
    trace = subprocess.run([sys.executable, "-X", "importtime", "-c", ""], env=os.environ | env, capture_output=True)
    return max(int(line.split(b"|")[1]) for line in trace.stderr.splitlines() if b"sitecustomize" in line) / 1000


@contextlib.contextmanager
def launched(*arguments: object, before: tuple[str, ...] = ()) -> Iterator[Launch]:
    running = Launch(("-q", *arguments), before=before)
    try:
        yield running
    finally:
        running.close()


def at_rest(title: str, count: int, *worker: str) -> None:
    with launched("-n", count, *worker) as running:
        running.expect("up", count)
        time.sleep(3)
        launcher = psutil.Process(running.pid)
        guard = next(child for child in launcher.children() if "guard" in child.cmdline())

        def cpu_seconds() -> float:
            return (
                sum(int(Path(f"/proc/{one.pid}/schedstat").read_text().split()[0]) for one in (launcher, guard)) / 1e9
            )

        before = cpu_seconds()
        time.sleep(WATCHED_SECONDS)
        share = (cpu_seconds() - before) / WATCHED_SECONDS
        own, helper = launcher.memory_info().rss / 1e6, guard.memory_info().rss / 1e6
        print(f"{title}: {share:.2%} of a CPU, {own:.1f} MB resident, and {helper:.1f} MB for the guard")


def idle() -> None:
    at_rest("beside 4 idle workers", 4, "sh", "-c", "echo up; exec sleep 600")


def production() -> None:
    port = free_ports(2)
    options = "--listen", f"127.0.0.1:{port}", "--metrics", f"127.0.0.1:{port + 1}", "--restart", "on-failure"
    options += "--health", "/", "--max-memory", "1G", "--log-format", "json", "--env", f"PORT={port}"
    with tempfile.TemporaryDirectory() as logs:
        server = "sh", "-c", 'echo up; exec "$@"', "sh", sys.executable, SERVE
        at_rest("the same with every production option", 4, *options, "--log-dir", logs, *server)


def watching() -> None:
    code = """
import threading, time
for _ in range(63):
    threading.Thread(target=time.sleep, args=[600]).start()
print('up')"""
    at_rest("watching 64 workers of 64 threads", 64, sys.executable, "-uSc", code)


def crowd() -> None:
    limited = "sh", "-c", 'ulimit -n 1024; exec "$@"', "sh"
    for options in [], ["--prefix"]:
        began = time.perf_counter()
        with launched("-n", 500, *options, "sh", "-c", "echo up; exec sleep 600", before=limited) as running:
            title = " ".join(["500 workers under ulimit -n 1024", *options])
            if running.expect("up$|cpulaunch: .*")[0] != "up":
                print(f"{title}: {running.text.strip()}")
                continue
            running.expect("up$", 500)
            started, family = time.perf_counter(), psutil.Process(running.pid).children(recursive=True)
            running.process.terminate()
            running.finish()
            stopped, left = time.perf_counter(), sum(alive(member.pid) for member in family)
            print(f"{title}: started in {started - began:.1f} s, stopped in {stopped - started:.2f} s, {left} left")


def restarts() -> None:
    options = "--restart", "always", "--restart-delay", 0, "--prefix", "--listen", "127.0.0.1:0"
    with launched(*options, "echo", "run") as running:
        launcher, readings = psutil.Process(running.pid), []
        for count in 100, 1100:
            running.expect("run$", count)
            descriptors = min(launcher.num_fds() for _ in range(500))  # A worker's pipes come and go.
            readings.append(f"{descriptors} descriptors and {launcher.memory_info().rss / 1e6:.1f} MB")
        print(f"1,000 restarts: from {readings[0]} to {readings[1]}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start_up, planning, hook, idle, production, watching, crowd, restarts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    for name in parser.parse_args().only or parts:
        parts[name]()
