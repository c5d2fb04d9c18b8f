"""`cpulaunch map` on two cores: against a split by hand and GNU parallel, on `cat`, and its memory."""

import argparse
import filecmp
import json
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from inference import describe_machine, spread

import cpulaunch
from cpulaunch.planning.variables import THREAD_VARIABLES

MAP = "cpulaunch map -qn 2"
EMBED = shlex.join([sys.executable, str(Path(__file__).parents[1] / "examples" / "minilm" / "embed.py")])
# MiniLM takes about three times as long for the first as for the second.
LONG, SHORT = 120, 34
WORDS = ["one", "two", "red", "blue", "cat", "dog", "runs", "sits"]
STUCK = """
import signal, sys
for line in sys.stdin.buffer:
    if line == b"stuck\\n":
        signal.pause()
    sys.stdout.buffer.write(line)
"""


def arms() -> dict[str, str]:
    """Return shell commands that turn the file `in` into `out`. The halves of `in` are ready as `half0` and `half1`."""
    cpus = [min(worker.cpus) for worker in cpulaunch.plan(2).workers]
    one_thread = f"env {' '.join(f'{name}=1' for name in THREAD_VARIABLES)}"
    halves = [
        f"({one_thread} taskset -c {cpu} {EMBED} <half{n} >out{n}; date +%s.%N >end{n})" for n, cpu in enumerate(cpus)
    ]
    pinned = f"{one_thread} taskset -c $(echo {cpus[0]} {cpus[1]} | cut -d' ' -f{{%}}) {EMBED}"
    return {
        "map": f"{MAP} --input in --output out -- {EMBED}",
        "halves by hand": f"{' & '.join(halves)}; wait; cat out0 out1 >out",
        # This keeps the order, and loads the model for each of eight blocks.
        "GNU parallel": f"parallel -k -j 2 --pipepart -a in --block -4 {shlex.quote(pinned)} >out",
    }


def seconds_for(command: str, folder: Path) -> float:
    (folder / "out").unlink(missing_ok=True)
    began = time.monotonic()
    subprocess.run(["bash", "-ec", command], cwd=folder, check=True)
    return time.monotonic() - began


def compare(name: str, lengths: tuple[int, int], lines: int, rounds: int, folder: Path) -> None:
    chance, commands = random.Random(0), arms()
    halves = [
        "".join(json.dumps({"text": " ".join(chance.choices(WORDS, k=length))}) + "\n" for _ in range(lines // 2))
        for length in lengths
    ]
    for path, text in zip(("half0", "half1", "in"), (*halves, "".join(halves)), strict=True):
        (folder / path).write_text(text)
    times, skews = {arm: [] for arm in commands}, []
    for _ in range(rounds):
        for arm in chance.sample([*commands], len(commands)):
            began = time.time()
            times[arm].append(seconds_for(commands[arm], folder))
            if arm == "halves by hand":
                first, second = (float((folder / f"end{n}").read_text()) - began for n in (0, 1))
                skews.append(first / second)
            if (folder / name).exists():
                assert filecmp.cmp(folder / "out", folder / name, shallow=False), f"{arm} gives other vectors"
            (folder / "out").replace(folder / name)
    print(f"{name}: map takes {statistics.median(times['map']):.1f} s")
    print(f"  by hand, the first half's time over the second's: {spread(skews)}")
    for arm in list(commands)[1:]:
        print(f"  throughput over {arm}: {spread([a / b for a, b in zip(times[arm], times['map'], strict=True)])}")


def peak_memory(lines: int, is_stuck: bool, folder: Path) -> float:
    """Return the launcher's peak in MiB, once it has dealt out all lines."""
    subprocess.run(
        f"(echo {'stuck' if is_stuck else 0}; seq {lines}) >in; rm -f out", shell=True, cwd=folder, check=True
    )
    command = [*shlex.split(MAP), "--output", "out", "--", sys.executable, "-c", STUCK]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        subprocess.run(["cat", "in"], cwd=folder, stdout=launcher.stdin, check=True)
        while psutil.Process(launcher.pid).cpu_percent(1) > 10:
            pass
        status = Path(f"/proc/{launcher.pid}/status").read_text()
        launcher.terminate()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["minilm", "cat", "memory"])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--lines", type=int, default=2000, help="for MiniLM")
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.only in (None, "minilm"):
            compare("even", (LONG, LONG), args.lines, args.rounds, folder)
            compare("uneven", (LONG, SHORT), args.lines, args.rounds, folder)
        if args.only in (None, "cat"):
            for width in 10, 200:
                (folder / "in").write_text(f"{'x' * (width - 1)}\n" * 1_000_000)
                command = f"{MAP} --input in --output out -- cat"
                rates = [1000 / seconds_for(command, folder) for _ in range(3)]
                print(f"cat, lines of {width} bytes: {statistics.median(rates):.0f} thousand a second")
        if args.only in (None, "memory"):
            for is_stuck in False, True:
                peaks = [f"{peak_memory(lines, is_stuck, folder):.1f}" for lines in (1_000_000, 10_000_000)]
                print(f"MiB for one and ten million lines{', the first stuck' * is_stuck}: {' and '.join(peaks)}")


if __name__ == "__main__":
    main()
