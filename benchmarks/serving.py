"""What a crash, a `scale` and a TERM cost in failed requests, behind `--listen`, under bounded loopback load."""

import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.load import Load, get
from tests.support.running import ROOT, Launch, free_ports

REPEATS, CLIENTS = 10, 8
SERVERS = {
    "uvicorn": ("uvicorn", "--log-level", "error", "--lifespan", "off", "tests.support.apps:asgi"),
    "gunicorn": ("gunicorn", "--log-level", "error", "tests.support.apps:wsgi"),
}


def crash(running: Launch, load: Load) -> None:
    answering = psutil.Process(next(iter(load.served)))
    (answering if answering.ppid() == running.pid else answering.parent()).kill()
    load.wait_for_workers(3)


def scale_down(running: Launch, load: Load) -> None:
    running.scale(1).check_returncode()


def scale_up(running: Launch, load: Load) -> None:
    running.scale(2).check_returncode()


def term(running: Launch, load: Load) -> None:
    running.process.terminate()
    running.finish()


def measure(command: tuple[str, ...]) -> dict[str, list[Load]]:
    loads = defaultdict(list)
    for _ in range(REPEATS):
        port = free_ports()
        options = "-q", "-n", 2, "--listen", f"127.0.0.1:{port}", "--restart", "on-failure"
        running = Launch((*options, "--", *command), cwd=ROOT)
        try:
            get(port)
            for event in crash, scale_down, scale_up, term:
                with Load(port, clients=CLIENTS) as load:
                    load.wait_for_workers(1 if event is scale_up else 2)
                    time.sleep(0.2)
                    event(running, load)
                loads[event.__name__].append(load)
        finally:
            running.close()
    return loads


if __name__ == "__main__":
    print(f"{REPEATS} of each event, 2 workers, {CLIENTS} clients, a connection a request")
    for name, command in SERVERS.items():
        for event, loads in measure(command).items():
            lost, served = sum(load.lost for load in loads), sum(load.served.total() for load in loads)
            refused = "" if event == "term" else f", {sum(load.refused for load in loads)} refused"
            slowest = max(load.slowest for load in loads)
            print(f"{name} {event}: {lost} lost{refused}, {served} served, the slowest in {slowest:.2f} s", flush=True)
