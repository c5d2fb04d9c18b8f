"""The built-in client. Requests come at random times, each on a new connection, and wait for no earlier answer.

It runs as a process of its own, so that the benchmark's own work delays no request, and prints a line of JSON a step.
"""

import http.client
import json
import pickle
import random
import resource
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf
from pathlib import Path
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.load import capacity
from cpulaunch.bench.load.bodies import Body, Rotation
from cpulaunch.bench.load.capacity import Goal, Offer, Step
from cpulaunch.core.http_request import HttpRequest
from cpulaunch.core.secrets import without_secrets
from cpulaunch.errors import TrialError

_MOST_AT_ONCE = 2000
_FIRST_TIMEOUT, _TIMEOUT = 120.0, 10.0  # A server may load its model at the first request.
_BUSY = 0.75  # of one CPU, which is all that Python's threads can use
_LATE = 0.05
_READ, _SHOWN = 1 << 16, 300  # of an answer that is a failure


class Order(NamedTuple):
    """An order tells the built-in client of one trial what to send, where, and what to measure."""

    request: HttpRequest
    goal: Goal
    seed: int = 0
    addresses: Sequence[tuple[str, int]] = ()
    workers: int = 1
    bodies: Sequence[Body] = ()  # in place of the request's own
    round: int = 0  # The trials of one round get the same arrivals, and the same bodies in the same order.


class _Exchange(NamedTuple):
    due: float
    sent: float
    ended: float
    failure: str
    answer: str

    @property
    def latency(self) -> float:
        return inf if self.failure else self.ended - self.due


class _FinalResponse(http.client.HTTPResponse):
    """A response that skips interim answers, such as 103 Early Hints. http.client by itself skips only 100."""

    def begin(self) -> None:
        super().begin()
        while self.status < http.client.OK and self.status != http.client.SWITCHING_PROTOCOLS:
            self.headers = None  # type: ignore[assignment]  # `begin` reads a head only while there is none.
            super().begin()


class _UnixConnection(http.client.HTTPConnection):
    """An HTTP connection to a Unix socket, whose address is given as (path, 0)."""

    def __init__(self, path: str, _: int, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class Client:
    def __init__(self, order: Order) -> None:
        self._order = order
        self.threads = ThreadPoolExecutor(_MOST_AT_ONCE)
        self.bodies = Rotation(order.bodies, order.round)
        self._shown = 0
        self._slowest_alone = 0.0

    def _next_request(self) -> HttpRequest:
        request = self._order.request
        if not self._order.bodies:
            return request
        body = self.bodies.take()
        return request._replace(
            body=body.content, headers={"Content-Type": body.content_type.encode(), **request.headers}
        )

    def _exchange(self, request: HttpRequest, address: tuple[str, int], due: float, timeout: float) -> _Exchange:
        sent, failure, answer = time.monotonic(), "", b""
        connection = (http.client.HTTPConnection if address[1] else _UnixConnection)(*address, timeout=timeout)
        connection.response_class = _FinalResponse
        try:
            connection.request(request.method, request.path, request.body, request.headers)
            with connection.getresponse() as response:
                answer = response.read()
            failure = "" if 200 <= response.status < 300 else f"status {response.status}"
        except TimeoutError:
            failure = f"no answer in {timeout:.0f} s"
        except (OSError, http.client.HTTPException) as error:
            failure = getattr(error, "strerror", None) or "the answer is cut short, or is not HTTP"
        finally:
            connection.close()
        shown = without_secrets(answer[:_READ].decode(errors="replace"), request.secrets)[:_SHOWN] if failure else ""
        return _Exchange(due, sent, time.monotonic(), failure, shown)

    def offer(self, offer: Offer) -> Step:
        # Arms in one round get the same arrivals, so that luck in those cancels.
        generator = random.Random(f"{self._order.seed} {self._order.round} {self._shown} {offer.percentile}")
        timeout = (
            _FIRST_TIMEOUT if offer.requests == 1 else _TIMEOUT + 5 * (self._order.goal.limit or self._slowest_alone)
        )
        offsets = offer.arrivals(generator)
        began, cpu_before = time.monotonic(), time.process_time()
        sent: list[Future[_Exchange]] = []
        judged = missed = 0
        for offset in offsets:
            time.sleep(max(0.0, began + offset - time.monotonic()))
            address = generator.choice(self._order.addresses)
            sent.append(self.threads.submit(self._exchange, self._next_request(), address, began + offset, timeout))
            while offsets[judged] + offer.limit < offset:
                missed += not sent[judged].done() or sent[judged].result().latency > offer.limit
                judged += 1
            if missed > offer.requests / 10:
                break
        cpu = (time.process_time() - cpu_before) / max(_LATE, time.monotonic() - began)
        exchanges = [one.result() for one in sent]
        if offer.requests == 1:
            self._slowest_alone = max(self._slowest_alone, exchanges[0].ended - began)
        lateness = statistics.percentile(sorted(one.sent - one.due for one in exchanges), 90)
        failed = next((one for one in exchanges if one.failure), exchanges[0])
        latencies = sorted(one.latency for one in exchanges)
        answers = sorted(one.ended for one in exchanges if not one.failure)
        served = capacity.served(offer.rate, [one.due for one in exchanges], answers)
        is_bound = cpu > _BUSY or lateness > min(_LATE, offer.limit / 4)
        step = Step(offer.rate, latencies, served, failed.failure, failed.answer, is_bound)
        if offer.percentile:
            self._shown += 1
            _print("step", _summary(step, offer.percentile))
        return step


def _summary(step: Step, wanted: int) -> dict[str, float | None]:
    def milliseconds(percent: int) -> float | None:
        latency = statistics.percentile(step.latencies, percent)
        return None if latency == inf else 1000 * latency

    percent = min(wanted, statistics.supported_percentile(len(step.latencies)))
    counts = {"rate": step.rate, "requests": len(step.latencies), "failed": step.failed, "percentile": percent}
    return {**counts, "latency": milliseconds(percent), "median": milliseconds(50)}


def _print(kind: str, value: object) -> None:
    print(json.dumps({kind: value}), flush=True)


def main() -> None:
    order: Order = pickle.loads(Path(sys.argv[1]).read_bytes())
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    threading.stack_size(512 << 10)
    client = Client(order)
    try:
        outcome = capacity.measure(client.offer, order.goal, order.workers, time.monotonic)
        _print("outcome", outcome._replace(bodies_sent=client.bodies.sent, bodies_repeated=client.bodies.repeated))
    except TrialError as error:
        _print("error", [error.message, error.hint, error.output])
