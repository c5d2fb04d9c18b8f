"""A filter for `map`. It answers a line in capitals, unless the line is one of the commands below.

Usage: filter.py BATCH, where 0 reads everything first. Under $SHOW_WORKER it answers with facts about itself.
"""

import itertools
import os
import sys
import time


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def answers(line):
    word, _, argument = line.rstrip(b"\n").decode(errors="replace").partition(" ")
    if word == "bad":
        raise ValueError(f"cannot use {argument}")
    if word == "crash":
        os.abort()
    if word == "complain":
        print("something is wrong", flush=True)
        sys.exit(3)
    if word == "once" and not os.path.exists(argument):
        open(argument, "w").close()
        os.kill(os.getpid(), 9)
    if word == "wait":
        open(f"{argument}.reached", "w").close()
        wait_for(argument)
    if word == "touch":
        open(argument, "w").close()
    if word == "sleep":
        time.sleep(float(argument))
    if word in ("skip", "shrug"):
        shrugs.extend([line] * (word == "shrug"))
        return []
    if os.environ.get("SHOW_WORKER"):
        facts = os.getpid(), os.environ["OMP_NUM_THREADS"], *os.sched_getaffinity(0)
        return [" ".join(map(str, facts)).encode() + b"\n"]
    return [line.upper()] * (2 if word == "twice" else 1)


shrugs = []  # As in jq, these give no line, and show only in the exit status.
if os.environ.get("LATE") == os.environ["CPULAUNCH_WORKER_RANK"]:
    time.sleep(0.4)
while batch := list(itertools.islice(sys.stdin.buffer, int(sys.argv[1]) or None)):
    sys.stdout.buffer.write(b"".join(answer for line in batch for answer in answers(line)))
    sys.stdout.buffer.flush()
sys.exit(5 if shrugs else 0)
