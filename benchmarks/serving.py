"""What a crash, a `scale` and a TERM cost in failed requests, with no capability, under bounded loopback load."""

import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.load import Load
from tests.support.running import ROOT, UNPRIVILEGED, Launch, free_ports

REPEATS, CLIENTS = 10, 8
UVICORN = "uvicorn --log-level error --lifespan off --port {port} tests.support.apps:asgi"
GUNICORN = "gunicorn --log-level error --bind 127.0.0.1:{port} tests.support.apps:wsgi"
# The server, and whether its clients keep their connections. gunicorn's sync worker closes each one.
ARMS = {"uvicorn": (UVICORN, False), "gunicorn": (GUNICORN, False), "uvicorn, keep-alive": (UVICORN, True)}


def crash(running: Launch, load: Load) -> None:
    answering = psutil.Process(next(iter(load.served)))
    (answering if answering.ppid() == running.pid else answering.parent()).kill()
    running.expect(r"worker \d: CPUs", 3)
    time.sleep(1.5)  # Keep-alive clients never reach the successor, so no answer shows that it serves.


def scale_down(running: Launch, load: Load) -> None:
    running.scale(1).check_returncode()


def scale_up(running: Launch, load: Load) -> None:
    running.scale(2).check_returncode()


def term(running: Launch, load: Load) -> None:
    running.process.terminate()
    running.finish()


def measure(command: str, keep_alive: bool) -> dict[str, list[Load]]:
    loads = defaultdict(list)
    for _ in range(REPEATS):
        port = free_ports()
        arguments = "-n", 2, "--restart", "on-failure", "--", *command.format(port=port).split()
        running = Launch(arguments, cwd=ROOT, before=UNPRIVILEGED)
        try:
            running.expect("all 2 workers serve")
            for event in crash, scale_down, scale_up, term:
                with Load(port, clients=CLIENTS, keep_alive=keep_alive) as load:
                    load.wait_for_answers(100)
                    event(running, load)
                loads[event.__name__].append(load)
        finally:
            running.close()
    return loads


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    print(f"{REPEATS} of each event, 2 workers, {CLIENTS} clients")
    for name, arm in ARMS.items():
        for event, loads in measure(*arm).items():
            lost, served = sum(load.lost for load in loads), sum(load.served.total() for load in loads)
            refused = "" if event == "term" else f", {sum(load.refused for load in loads)} refused"
            slowest = max(load.slowest for load in loads)
            print(f"{name} {event}: {lost} lost{refused}, {served} served, the slowest in {slowest:.2f} s", flush=True)
