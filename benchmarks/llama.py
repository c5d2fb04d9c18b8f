"""A llama-server for each core, under cpulaunch and by hand, beside one server with slots. It must be on PATH.

All arms stay up, and take turns in shuffled order. By hand there is no proxy: each client keeps to one server.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["TEST_PATIENCE"] = "300"
sys.path.append(str(Path(__file__).parents[1]))
from tests.support import gguf
from tests.support.load import connection_to
from tests.support.running import CPULAUNCH, UNPRIVILEGED, Launch, free_ports, run_json, until

BY_HAND = "by hand"
PROMPT_TOKENS, NEW_TOKENS = 32, 32
CLIENTS_A_CORE = 4


def is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(connection_to(port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def start_arms(stack: contextlib.ExitStack, model: Path, cpus: list[int]) -> dict[str, list[int]]:
    def start(*command: object) -> int:
        port = free_ports()
        program, *words = (str(word).replace("PORT", str(port)) for word in command)
        stack.enter_context(contextlib.closing(Launch(words, before=UNPRIVILEGED, program=program)))
        until(lambda: is_healthy(port))
        return port

    def server(slots: int, port: str = "PORT") -> tuple[object, ...]:
        return (
            "llama-server",
            "--log-disable",
            "-m",
            model,
            "--cache-ram",
            0,
            "-c",
            256 * slots,
            "-np",
            slots,
            "--port",
            port,
        )

    def launched(slots: int) -> list[int]:
        options = "-q", "-n", len(cpus), "--listen", "127.0.0.1:PORT", "--health", "/health", "--balance", "requests"
        return [start(CPULAUNCH, *options, "--concurrency", slots, "--", *server(slots, "{port}"))]

    most = CLIENTS_A_CORE * len(cpus)
    return {
        BY_HAND: [start("taskset", "-c", cpu, *server(1), "-t", 1) for cpu in cpus],
        "cpulaunch": launched(1),
        f"cpulaunch, {CLIENTS_A_CORE} slots each": launched(CLIENTS_A_CORE),
        f"one server, {len(cpus)} slots": [start(*server(len(cpus)), "-t", len(cpus))],
        f"one server, {most} slots": [start(*server(most), "-t", len(cpus))],
    }


def turn(ports: list[int], clients: int, each: int) -> tuple[float, list[float]]:
    """Return the tokens a second, and each request's seconds."""

    def ask(port: int) -> float:
        prompt = random.choices(range(300, 700), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "n_predict": NEW_TOKENS, "ignore_eos": True, "cache_prompt": False, "temperature": 0}
        began = time.perf_counter()
        with contextlib.closing(connection_to(port)) as connection:
            connection.request("POST", "/completion", json.dumps(body))
            if (tokens := json.load(connection.getresponse())["tokens_predicted"]) != NEW_TOKENS:
                raise SystemExit(f"an answer has {tokens} tokens")
        return time.perf_counter() - began

    def client(index: int) -> list[float]:
        return [ask(ports[index % len(ports)]) for _ in range(each)]

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        taken = [one for own in threads.map(client, range(clients)) for one in own]
    return NEW_TOKENS * len(taken) / (time.perf_counter() - began), taken


def compare(arms: dict[str, list[int]], clients: int, each: int, rounds: int) -> None:
    turns: dict[str, list[tuple[float, list[float]]]] = {arm: [] for arm in arms}
    for _ in range(rounds):
        for arm in random.sample(list(arms), len(arms)):
            turns[arm].append(turn(arms[arm], clients, each))
    print(f"clients: {clients}; requests to each arm: {clients * each * rounds}")
    for arm, own in turns.items():
        ratios = [ours / theirs for (ours, _), (theirs, _) in zip(own, turns[BY_HAND], strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4)
        p99 = statistics.quantiles([one for _, taken in own for one in taken], n=100, method="inclusive")[98]
        speed = statistics.median(rate for rate, _ in own)
        print(f"  {arm}: {speed:.0f} tokens/s, {ratio:.2f} ({low:.2f}-{high:.2f}); p99 {p99:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file; by default, 50 million random weights in Q8_0")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    cpus = [worker["cpus"][0] for worker in run_json("--ncores-per-instance", 1, "--dry-run", "--json")["workers"]]
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
        model = args.model or gguf.write(path, width=576, layers=10, hidden=1536, heads=9, words=8192)
        arms = start_arms(stack, model, cpus)
        for clients, each in (1, 3), (len(cpus), 4), (CLIENTS_A_CORE * len(cpus), 1):
            compare(arms, clients, each, args.rounds)


if __name__ == "__main__":
    main()
