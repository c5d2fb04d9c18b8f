"""What each event in a server's life costs its clients, beside gunicorn as the master, under bounded loopback load.

Two workers, with no capability, serve requests of 10 ms to 8 clients. A request has failed if it was refused, reset or
not answered in 10 s; no client retries.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.load import Load, get
from tests.support.running import ROOT, UNPRIVILEGED, Launch, free_ports, until

CLIENTS, CLIENT_TIMEOUT = 8, 10
LOAD_SECONDS, HUNG_AFTER = 2, 3
UVICORN = "uvicorn --log-level critical --lifespan off --port {port} tests.support.model:asgi"
GUNICORN = "gunicorn --log-level critical --bind 127.0.0.1:{port} tests.support.model:wsgi"
THREADED = f"{GUNICORN} --threads 8"  # gunicorn's default worker closes every connection
LAUNCHER = f"cpulaunch -q -n 2 --restart on-failure --ready-timeout 6 --health /health --health-timeout {HUNG_AFTER}"
# The command, and whether its clients keep their connections.
ARMS = {
    "cpulaunch, uvicorn": (f"{LAUNCHER} --max-memory 200M -- {UVICORN}", False),
    "cpulaunch, gunicorn": (f"{LAUNCHER} --max-memory 200M -- {GUNICORN} --timeout 0", False),
    "gunicorn alone": (f"{GUNICORN} --workers 2 --timeout {HUNG_AFTER}", False),
    "keep-alive: cpulaunch, uvicorn": (f"{LAUNCHER} -- {UVICORN}", True),
    "keep-alive: cpulaunch, gunicorn": (f"{LAUNCHER} -- {THREADED}", True),
    "keep-alive: gunicorn alone": (f"{THREADED} --workers 2", True),
}


class Server(Launch):
    def __init__(self, command: str, folder: Path) -> None:
        self.port, self.model = free_ports(), folder / "model"
        self.model.write_text("one")
        program, *arguments = command.format(port=self.port).split()
        self.is_launcher = program == "cpulaunch"
        env = {"MODEL": str(self.model), "LOAD_SECONDS": str(LOAD_SECONDS), "XDG_RUNTIME_DIR": str(folder)}
        super().__init__(arguments, env=env, before=UNPRIVILEGED, program=program, cwd=ROOT)

    def ask(self, path: str = "/") -> int:
        return json.loads(get(self.port, path))["pid"]

    def roll_out(self, model: str) -> None:
        self.model.write_text(model)
        if self.is_launcher:
            self.reload()
        else:
            self.signal(signal.SIGHUP)
            time.sleep(3 * LOAD_SECONDS)


# An event returns the seconds until a new worker has answered, if it harms one.
Event = Callable[[Server, Load], float | None]


def recovery(load: Load) -> float:
    began = time.monotonic()
    load.wait_for_workers(3)
    return time.monotonic() - began


def kill(server: Server, load: Load) -> float:
    victim = psutil.Process(server.ask())
    (victim if victim.ppid() == server.pid else victim.parent()).kill()
    return recovery(load)


def stop_a_worker(server: Server, load: Load) -> float:
    os.kill(server.ask(), signal.SIGSTOP)
    return recovery(load)


def deadlock(server: Server, load: Load) -> float:
    with Load(server.port, "/deadlock", clients=1, timeout=0.2, requests=1):
        server.expect("deadlock in")
    return recovery(load)


def leak(server: Server, load: Load) -> float:
    server.ask("/leak/250")
    return recovery(load)


def scale(server: Server, load: Load) -> None:
    for count in 1, 2:
        server.scale(count).check_returncode()


def term(server: Server, load: Load) -> None:
    server.signal(signal.SIGTERM)
    server.finish()


EVENTS: dict[str, Event] = {
    "a good model": lambda server, _: server.roll_out("slow two"),
    "a crashing model": lambda server, _: server.roll_out("crash"),
    "a hanging model": lambda server, _: server.roll_out("hang"),
    "scale down and up": scale,
    "TERM": term,
    "a killed worker": kill,
    "a stopped worker": stop_a_worker,
    "a deadlocked worker": deadlock,
    "a leaking worker": leak,
}


def applies(event: str, arm: str) -> bool:
    if "alone" in arm and event in ("scale down and up", "a leaking worker"):
        return False  # gunicorn has no limit on memory.
    return "keep-alive" not in arm or event in ("a good model", "scale down and up", "TERM")


@contextlib.contextmanager
def serving(command: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Server(command, Path(folder))) as server:
        pids = set()
        until(lambda: pids.add(server.ask()) or len(pids) == 2)
        yield server


def measure(event: Event, command: str, keep_alive: bool) -> tuple[Load, float | None]:
    with serving(command) as server, Load(server.port, "/", CLIENTS, keep_alive, CLIENT_TIMEOUT) as load:
        load.wait_for_answers(100)
        seconds = event(server, load)
    return load, seconds


def report(event: str, arm: str, runs: list[tuple[Load, float | None]]) -> str:
    loads, times = zip(*runs, strict=True)
    failed = [load.lost + (0 if event == "TERM" else load.refused) for load in loads]
    served, slowest = sum(load.served.total() for load in loads), max(load.slowest for load in loads)
    recovered = "" if None in times else f", recovered in {statistics.median(times):.1f} s"
    return f"  {arm}: failed {failed} beside {served} answered, the slowest in {slowest:.2f} s{recovered}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=EVENTS, action="append")
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for event in args.only or EVENTS:
        runs = {arm: [] for arm in ARMS if applies(event, arm)}
        for _ in range(args.repeats):
            for arm in runs:
                runs[arm].append(measure(EVENTS[event], *ARMS[arm]))
        print(event, *(report(event, arm, runs[arm]) for arm in runs), sep="\n", flush=True)
