"""Both kinds of `--balance` beside a random choice, `uvicorn --workers` and gunicorn, under bounded loopback load.

All arms of a work stay up, and take turns in shuffled order. Within a round, each gets the same requests.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import numpy
import psutil

os.environ["TEST_PATIENCE"] = "120"
sys.path.append(str(Path(__file__).parents[1]))
from balance_apps import WORK

from cpulaunch.planning.variables import THREAD_VARIABLES
from tests.support.load import Load, get
from tests.support.running import UNPRIVILEGED, Launch, free_ports

CLIENTS = 8
LAUNCHER = "cpulaunch -q -n {workers} --listen 127.0.0.1:{port}"
UVICORN = "uvicorn --log-level critical --lifespan off {uvicorn}"
GUNICORN = "gunicorn --log-level critical --bind 127.0.0.1:{port} --workers {workers} {gunicorn}"
CONNECTIONS, REQUESTS, RANDOM = "default", "--balance requests", "at random"
ARMS = {
    CONNECTIONS: f"{LAUNCHER} {{options}} -- {UVICORN}",
    "default, Flask": "cpulaunch -q -n {workers} -- python balance_apps.py {port}",
    RANDOM: f"python at_random.py {LAUNCHER.partition(' ')[2]} -- {UVICORN}",
    REQUESTS: f"{LAUNCHER} {{options}} {REQUESTS} -- {UVICORN}",
    "uvicorn --workers": f"{UVICORN} --port {{port}} --workers {{workers}} --timeout-worker-healthcheck 120",
    "gunicorn": GUNICORN,
}
SLEEP = {"uvicorn": "balance_apps:asgi", "gunicorn": "balance_apps:wsgi"}
MINILM = {"uvicorn": "--factory balance_apps:minilm", "gunicorn": "-k asgi 'balance_apps:minilm()'"}

# Given a port and a seed, returns each request's seconds, and the seconds of all.
Work = Callable[[int, int], Awaitable[tuple[list[float], float]]]


class Client:
    """Keeps its connection for as long as the server does."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._writer: asyncio.StreamWriter | None = None

    async def timed(self, path: str) -> float:
        began = time.perf_counter()
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        if not head.startswith(b"http/1.1 200"):
            raise ConnectionError(head)
        await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        seconds = time.perf_counter() - began
        if b"connection: close" in head:
            self.close()
        return seconds

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


def sleeps(_: int) -> Iterator[str]:
    return itertools.repeat("/")


def texts(seed: int) -> Iterator[str]:
    """Mostly queries, and every fifth a passage."""
    chance = random.Random(seed)
    for index in itertools.count():
        yield "/" + "-".join(["core"] * (chance.randint(50, 120) if index % 5 == 0 else chance.randint(3, 15)))


def keep_alive(
    paths: Callable[[int], Iterator[str]], clients: int, requests: int, pause: float = 0, apart: float = 0
) -> Work:
    """With clients that connect `apart`, the clock starts when the last one has."""

    async def work(port: int, seed: int) -> tuple[list[float], float]:
        wanted, taken, began = itertools.islice(paths(seed), requests), [], time.perf_counter()

        async def ask(delay: float) -> None:
            nonlocal began
            if apart:
                await asyncio.sleep(delay)
                began = time.perf_counter()
                taken.clear()
            with contextlib.closing(Client(port)) as client:
                for path in wanted:
                    taken.append(await client.timed(path))
                    await asyncio.sleep(pause)

        await asyncio.gather(*(ask(index * apart) for index in range(clients)))
        return taken, time.perf_counter() - began

    return work


def random_arrivals(rate: float, requests: int, varies: bool = False, bursts: int = 1, path: str = "/") -> Work:
    """Service times that vary are exponential. With `bursts`, one arrival in 20 is of so many connections at once."""

    async def work(port: int, seed: int) -> tuple[list[float], float]:
        async def ask(delay: float, path: str) -> float:
            await asyncio.sleep(delay)
            with contextlib.closing(Client(port)) as client:
                return await client.timed(path)

        chance, began = random.Random(seed), time.perf_counter()
        moments = itertools.accumulate(chance.expovariate(rate * 20 / (19 + bursts)) for _ in range(requests))
        delays = [at for index, at in enumerate(moments) for _ in range(1 if index % 20 else bursts)][:requests]
        paths = [f"/sleep/{chance.expovariate(1 / WORK)}" if varies else path for _ in delays]
        return list(await asyncio.gather(*map(ask, delays, paths))), time.perf_counter() - began

    return work


@contextlib.contextmanager
def serving(command: str, workers: int, apps: dict[str, str], options: str = "") -> Iterator[tuple[Launch, int]]:
    port = free_ports()
    program, *arguments = shlex.split(command.format(port=port, workers=workers, options=options, **apps))
    env = dict.fromkeys(THREAD_VARIABLES, "1")
    server = Launch(arguments, env=env, before=UNPRIVILEGED, program=program, cwd=Path(__file__).parent)
    with contextlib.closing(server):
        get(port, "/ready")
        with Load(port, "/" if apps is SLEEP else "/ready", clients=2 * workers) as load:
            load.wait_for_workers(workers)
        yield server, port


def compare(title: str, ports: dict[str, int], work: Work, rounds: int) -> None:
    results: dict[str, list[tuple[list[float], float]]] = {arm: [] for arm in ports}
    for seed in range(rounds):
        for arm in random.sample(list(ports), len(ports)):
            results[arm].append(asyncio.run(work(ports[arm], seed)))
    print(title)
    rates = {arm: [len(taken) / seconds for taken, seconds in runs] for arm, runs in results.items()}
    for arm, runs in results.items():
        cuts = statistics.quantiles([one * 1000 for taken, _ in runs for one in taken], n=100)
        low, ratio, high = statistics.quantiles(map(float.__truediv__, rates[arm], rates[RANDOM]), n=4)
        speed = f"{statistics.median(rates[arm]):.1f} requests/s, {ratio:.2f} ({low:.2f}-{high:.2f})"
        print(f"  {arm}: {speed}; p50 {cuts[49]:.2f} ms, p99 {cuts[98]:.1f} ms", flush=True)


def all_arms(stack: contextlib.ExitStack, workers: int, apps: dict[str, str]) -> dict[str, int]:
    return {
        arm: stack.enter_context(serving(ARMS[arm], workers, apps))[1]
        for arm in ARMS
        if apps is SLEEP or "Flask" not in arm
    }


def sleeping() -> None:
    with contextlib.ExitStack() as stack:
        ports = all_arms(stack, 8, SLEEP)
        compare("8 workers that sleep 40 ms, 8 keep-alive clients", ports, keep_alive(sleeps, CLIENTS, 320), 5)
        compare("the same, connecting 50 ms apart", ports, keep_alive(sleeps, CLIENTS, 320, apart=0.05), 5)
        rate = 0.7 * 8 / WORK
        compare("random arrivals at 70% load", ports, random_arrivals(rate, 700), 4)
        compare("the same, service times that vary", ports, random_arrivals(rate, 700, varies=True), 4)
        compare("the same, with bursts of 16", ports, random_arrivals(rate, 700, bursts=16), 2)


def trivial() -> None:
    with contextlib.ExitStack() as stack:
        servers = {arm: stack.enter_context(serving(ARMS[arm], 2, SLEEP)) for arm in (CONNECTIONS, RANDOM)}
        for title, options in ("a connection each", ()), ("keep-alive", ("-H", "X: y")):
            ratios = []
            for _ in range(50):
                rates = {arm: wrk(servers[arm][1], options) for arm in random.sample(list(servers), 2)}
                ratios.append(rates[CONNECTIONS] / rates[RANDOM])
            print("empty requests, {0}: {2:.2f} ({1:.2f}-{3:.2f})".format(title, *statistics.quantiles(ratios, n=4)))
        time.sleep(3)
        trees = {arm: [server.pid] for arm, (server, _) in servers.items()}
        before = {arm: sum(map(nanoseconds_run, pids)) for arm, pids in trees.items()}
        time.sleep(20)
        for arm, pids in trees.items():
            print(f"  {arm}, idle afterwards: {(sum(map(nanoseconds_run, pids)) - before[arm]) / 20e9:.2%} of a CPU")


def nanoseconds_run(pid: int) -> int:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])


def wrk(port: int, options: tuple[str, ...]) -> float:
    command = "wrk", "-t1", "-c16", "-d1s", *(options or ("-H", "Connection: close")), f"http://127.0.0.1:{port}/ready"
    return float(re.search(r"Requests/sec: *([\d.]+)", subprocess.check_output(command, text=True))[1])


def idle() -> None:
    with contextlib.ExitStack() as stack:
        work = keep_alive(lambda _: itertools.repeat("/ready"), 1, 100, pause=0.005)
        compare("2 idle workers, one keep-alive client, an empty request", all_arms(stack, 2, SLEEP), work, 5)


def minilm() -> None:
    with contextlib.ExitStack() as stack:
        ports = all_arms(stack, 2, MINILM)
        compare("MiniLM, 2 workers, 8 keep-alive clients", ports, keep_alive(texts, CLIENTS, 150), 15)


def capacity(limit: float = 0.1, rounds: int = 11) -> None:
    """One Flask app on gunicorn's sync workers: one under each of ours, or two under taskset with the thread variables.

    Turns are short, so that all arms meet the same noise. A stall spoils a turn, so the median p99 counts.
    """
    app, path = {"gunicorn": "'balance_apps:minilm_flask()'"}, "/" + "-".join(["core"] * 12)
    alone, cpus = GUNICORN.replace("{workers}", "1"), ",".join(map(str, os.sched_getaffinity(0)))
    commands = {"gunicorn": f"taskset -c {cpus} {GUNICORN}"}
    commands |= {arm: ARMS[arm].replace(UVICORN, alone) for arm in (CONNECTIONS, RANDOM)}
    with contextlib.ExitStack() as stack:
        ports = {arm: stack.enter_context(serving(command, 2, app))[1] for arm, command in commands.items()}
        taken, seconds = asyncio.run(keep_alive(lambda _: itertools.repeat(path), CLIENTS, 600)(ports["gunicorn"], 0))
        rates = [part * len(taken) / seconds for part in (0.5, 0.65, 0.8, 0.95)]
        tails: dict[tuple[str, float], list[float]] = {(arm, rate): [] for arm in ports for rate in rates}
        for seed, rate in itertools.product(range(rounds), rates):
            for arm in random.sample(list(ports), len(ports)):
                taken = asyncio.run(random_arrivals(rate, 200, path=path)(ports[arm], seed))[0]
                tails[arm, rate].append(statistics.quantiles(taken, n=100)[98])
    print("MiniLM, 2 sync workers, p99 in ms at", ", ".join(f"{rate:.0f}" for rate in rates), "requests/s")
    for arm in ports:
        curve = [statistics.median(tails[arm, rate]) for rate in rates]
        crossing = numpy.interp(limit, numpy.maximum.accumulate(curve), rates, left=numpy.nan, right=numpy.nan)
        print(f"  {arm}: {', '.join(f'{1000 * one:.0f}' for one in curve)}; capacity {crossing:.0f}", flush=True)


def changes() -> None:
    def recycle(server: Launch, port: int) -> None:
        server.status("--wait", 60).check_returncode()
        old = server.pids()
        get(port, "/leak")
        while all(map(psutil.pid_exists, old)):
            time.sleep(0.1)

    events = {
        "scale": lambda server, _: [server.scale(count).check_returncode() for count in (2, 4)],
        "reload": lambda server, _: server.reload().check_returncode(),
        "recycling": recycle,
    }
    print("failed requests of 8 keep-alive clients that never retry, 4 workers, in each of 3 events")
    for arm in CONNECTIONS, REQUESTS:
        with serving(ARMS[arm], 4, SLEEP, "--max-memory 120M") as (server, port):
            for name, event in events.items():
                loads = []
                for _ in range(3):
                    with Load(port, clients=CLIENTS, keep_alive=True) as load:
                        load.wait_for_answers(20)
                        event(server, port)
                    loads.append(load)
                failed, served = [load.lost + load.refused for load in loads], sum(one.served.total() for one in loads)
                print(f"  {arm}, {name}: {failed} beside {served} answered", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sleeping, trivial, idle, minilm, capacity, changes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in parser.parse_args().only or parts:
        parts[name]()
