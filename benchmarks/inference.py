"""Throughput of real models under each launcher, as ratios. `benchmarks/run inference` sets it up and runs it.

All arms load their model and sleep. They then take short turns in shuffled order, so that a noisy minute hits
them alike. The whole is repeated with fresh processes, because each process has its own luck with memory.
"""

import argparse
import contextlib
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import models
import quota

import cpulaunch
from cpulaunch.host import libraries
from cpulaunch.host.sysroot import Sysroot, fields
from cpulaunch.planning.variables import THREAD_VARIABLES

LOAD_TIMEOUT = 600


class Work(NamedTuple):
    model: str
    old_onnx: bool = False
    under_quota: bool = False
    native: bool = False
    also: tuple[str, ...] = ()


WORKS = {
    "minilm-onnx": Work("minilm-onnx"),
    "minilm-onnx-1.19.2": Work("minilm-onnx", old_onnx=True),
    "native-minilm-onnx-1.19.2": Work("minilm-onnx", old_onnx=True, native=True),
    "resnet-torch": Work("resnet-torch", also=("--memory-allocator keep",)),
    "minilm-torch": Work("minilm-torch"),
    "quota-minilm-onnx": Work("minilm-onnx", under_quota=True),
    "quota-minilm-torch": Work("minilm-torch", under_quota=True),
}
# What --speedups runs, against the two best other ways to launch.
SPEEDUP_WORKS = (
    *("minilm-torch", "distilbert-torch", "dinov2-torch", "resnet-torch", models.RANDOM_SHAPES),
    *("mlp-torch", "distilgpt2-torch", "whisper-torch", "minilm-onnx"),
)
BEST_RUN_CPU = "run_cpu, tcmalloc, Intel OpenMP"
WORKS |= {name: Work(name) for name in SPEEDUP_WORKS if name not in WORKS}


def arms(work: Work, scratch: Path, extra: list[str]) -> dict[str, list[list[str]]]:
    """Return each arm's command lines, which the worker's script and arguments complete."""
    count = 1 if work.under_quota else 2
    by_hand = [
        ["env", *(f"{name}={1 if work.under_quota else worker.threads}" for name in THREAD_VARIABLES)]
        + ([] if work.under_quota else ["taskset", "-c", str(worker.cpus)])
        for worker in cpulaunch.plan(count).workers
    ]
    run_cpu = [sys.executable, "-m", "torch.backends.xeon.run_cpu", f"--ninstances={count}"]
    ours = ["cpulaunch", f"--ninstances={count}"]
    if work.native:
        found = {"cpulaunch without --hide-other-cpus": [ours], "no launcher": [[]] * count, "by hand": by_hand}
        ours = [*ours, "--hide-other-cpus"]
    else:
        found = {
            "no launcher": [[sys.executable]] * count,
            "OMP_NUM_THREADS=1": [["env", "OMP_NUM_THREADS=1", sys.executable]] * count,
            "run_cpu": [[*run_cpu, "--disable-iomp", "--use-default-allocator"]],
            "by hand": [[*words, sys.executable] for words in by_hand],
        }
        if prefix := preloads_for_run_cpu(scratch):
            found[BEST_RUN_CPU] = [["env", f"CONDA_PREFIX={prefix}", *run_cpu]]
    found["cpulaunch"] = [ours]
    if work.old_onnx:
        edited = f"EDITED_PROGRAM_THREADS={cpulaunch.plan(count).workers[0].threads}"
        found["by hand, program edited"] = [["env", edited, *words] for words in found["by hand"]]
    return found | {options: [[*ours, *shlex.split(options)]] for options in extra}


def preloads_for_run_cpu(scratch: Path) -> Path | None:
    """Link the libraries that run_cpu preloads under the only names it knows, if they are installed."""
    paths = {"libtcmalloc.so": "tcmalloc", "libiomp5.so": "intel-openmp"}
    paths = {link: libraries.find(name, os.environ) for link, name in paths.items()}
    if not all(paths.values()):
        print("tcmalloc or Intel OpenMP is not installed, so run_cpu is measured only without them", file=sys.stderr)
        return None
    (scratch / "lib").mkdir()
    for link, path in paths.items():
        (scratch / "lib" / link).symlink_to(path)
    return scratch


@contextlib.contextmanager
def started(command: list[str], environ: dict[str, str], log: Path):
    with log.open("a") as output:
        child = subprocess.Popen(command, env=environ, stdout=output, stderr=output, start_new_session=True)
    try:
        yield child
    finally:
        try:
            child.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def worker_command(work: Work, scratch: Path, old_onnx: str) -> list[str]:
    """Return the worker's script or program, and its arguments up to the socket's address."""
    if not work.native:
        return [str(Path(__file__).with_name("turn_taker.py")), work.model]
    program = scratch / "native_minilm"
    if not program.exists():
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("native_minilm.c"), "-ldl"], check=True)
    return [str(program), f"{old_onnx}/onnxruntime/capi/libonnxruntime.so.1.19.2", models.minilm_onnx_file()]


def start_arm(stack: contextlib.ExitStack, work: Work, commands: list[list[str]], address: Path, old_onnx: str) -> list:
    """Start an arm's workers and return a stream to each, once all have loaded the model."""
    environ = os.environ | ({"PYTHONPATH": old_onnx} if work.old_onnx else {})
    enter = stack.enter_context(quota.one_cpu()) if work.under_quota else []
    log, script = address.with_suffix(".log"), [*worker_command(work, address.parent, old_onnx), str(address)]
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(address))
        server.listen()
        server.settimeout(1)
        children = [stack.enter_context(started([*enter, *words, *script], environ, log)) for words in commands]
        streams, deadline = [], time.monotonic() + LOAD_TIMEOUT
        while len(streams) < (1 if work.under_quota else 2):
            if time.monotonic() > deadline or any(child.poll() is not None for child in children):
                sys.exit(f"{shlex.join(commands[0])} did not start:\n{log.read_text()[-2000:]}")
            with contextlib.suppress(TimeoutError), server.accept()[0] as connection:
                streams.append(stack.enter_context(connection.makefile("rw")))
    return streams


def take_turn(streams: list, seconds: float) -> tuple[float, float]:
    """Return the arm's requests a second and its p95 latency."""
    time.sleep(0.15)  # The last arm's threads spin a little before they sleep, and its quota period must end.
    for stream in streams:
        print(seconds, file=stream, flush=True)
    taken = [json.loads(stream.readline()) for stream in streams]
    return sum(len(times) / sum(times) for times in taken), models.p95([one for times in taken for one in times])


def measure(work: Work, args: argparse.Namespace) -> dict[str, list[tuple[float, float]]]:
    samples, dice = defaultdict(list), random.Random(0)
    for _ in range(args.launches):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            chosen = [
                (name, commands)
                for name, commands in arms(work, Path(folder), [*work.also, *args.also]).items()
                if not args.only or name in ("cpulaunch", *args.only, *args.also)
            ]
            dice.shuffle(chosen)
            running = [
                (name, start_arm(stack, work, commands, Path(folder, str(index)), args.old_onnx))
                for index, (name, commands) in enumerate(chosen)
            ]
            for _ in range(args.rounds):
                for name, streams in dice.sample(running, len(running)):
                    samples[name].append(take_turn(streams, args.seconds * (3 if work.under_quota else 1)))
    return samples


def spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def describe_machine() -> str:
    """Name the CPU, and say which speed-ups the default command has on it."""
    cpu = fields(Sysroot().first_paragraph("/proc/cpuinfo"))
    plan = subprocess.check_output(["cpulaunch", "--dry-run"], text=True).splitlines()
    speedups = [line for line in plan if line.startswith(("matmul", "huge pages"))]
    return "\n".join([f"{cpu.get('model name')}, family {cpu.get('cpu family')}", *speedups])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"default: all of {', '.join(WORKS)}")
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8, help="turns of each arm in each launch")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn; 3 times that under a quota")
    parser.add_argument("--only", action="append", metavar="ARM", help="compare with this arm alone; repeatable")
    parser.add_argument("--also", action="append", default=[], metavar="OPTIONS", help="add cpulaunch with OPTIONS")
    parser.add_argument("--old-onnx", default=f"{sys.prefix}/old-onnx", help="a folder that holds ONNX Runtime 1.19.2")
    parser.add_argument("--speedups", action="store_true", help="compare nine works with by hand and the best run_cpu")
    args = parser.parse_args()
    if args.speedups:
        args.works, args.only = args.works or SPEEDUP_WORKS, args.only or ["by hand", BEST_RUN_CPU]
    print(describe_machine())
    if unknown := set(args.works) - WORKS.keys():
        parser.error(f"no such work: {', '.join(unknown)}")
    print("The median of the ratios of all rounds, with its quartiles")
    for name in args.works or WORKS:
        if WORKS[name].old_onnx and not Path(args.old_onnx, "onnxruntime").is_dir():
            sys.exit(f"{args.old_onnx} holds no ONNX Runtime; run this through benchmarks/run")
        try:
            samples = measure(WORKS[name], args)
        except OSError as error:
            print(f"\n{name}: not measured: {error}")
            continue
        ours = samples.pop("cpulaunch")
        print(f"\n{name}: cpulaunch serves {statistics.median(rate for rate, _ in ours):.1f} requests/s")
        for arm, theirs in sorted(samples.items()):
            is_option = arm in (*WORKS[name].also, *args.also)
            pairs = list(zip(*((theirs, ours) if is_option else (ours, theirs)), strict=True))
            rate, latency = (spread([a[i] / b[i] for a, b in pairs]) for i in (0, 1))
            label = f"{arm} / cpulaunch" if is_option else f"cpulaunch / {arm}"
            print(f"  throughput {rate}  p95 latency {latency}  {label}", flush=True)


if __name__ == "__main__":
    main()
