"""The options of the built-in client, and `--max-latency`."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from cpulaunch.bench.load import bodies
from cpulaunch.bench.measure import MILLISECONDS, Measure
from cpulaunch.cli import types
from cpulaunch.cli.base import Option, Values, flag_of
from cpulaunch.cli.launch_options import http_request
from cpulaunch.core.http_request import HttpRequest
from cpulaunch.errors import ParseError, UsageError

_READ_FROM_OUTPUT = "client", "metric", "latency", "lower_is_better", "split_work", "input"


def _milliseconds(text: str) -> float:
    found = re.fullmatch(r"\s*(\d{0,9}\.?\d{1,9}(?:e-?\d)?) *([^\d\s]*)\s*", text.lower())
    if not found or not float(found[1]) or (found[2] or "ms") not in MILLISECONDS:
        raise ParseError(f"{text[:40]!r} is not a time above 0", "write it like 200ms or 1.5s")
    return float(found[1]) * MILLISECONDS[found[2] or "ms"]


def options() -> list[Option]:
    def option(flag: str, text: str, metavar: str, **details: Any) -> Option:
        return Option(flag, help=text, heading="Load a server", metavar=metavar, **details)

    request, header = http_request.REQUEST, http_request.HEADER
    time = types.Parsed("time", _milliseconds)
    return [
        option("--request", "Measure this request, sent at random times.", "'METHOD PATH'", type=request),
        option("--body", "Send this file as the body of every request.", "FILE", type=types.PATH),
        option("--bodies", "Send each line, or each file, as one request's body.", "FILE|FOLDER", type=types.PATH),
        option("--header", "Add this to every request. Repeatable.", "'NAME: VALUE'", type=header, multiple=True),
        option("--max-latency", "Find the highest rate with this p99, or limit --latency.", "TIME", type=time),
    ]


def read_request(values: Values) -> HttpRequest | None:
    request = http_request.read(values)
    if request is None:
        if values["max_latency"] and not values["latency"]:
            raise UsageError("--max-latency has nothing to limit", "add --request 'METHOD PATH', or --latency REGEX")
        return None
    for name in _READ_FROM_OUTPUT:
        if values[name]:
            raise UsageError(f"--request measures by itself, and conflicts with {flag_of(name)}", "give one of the two")
    return request


def read_bodies(values: Values) -> Sequence[bodies.Body]:
    if values["bodies"] is None:
        return ()
    if values["request"] is None:
        raise UsageError("--bodies belongs to a request", "add one, like --request 'POST /embed'")
    if values["body"] is not None:
        raise UsageError("--body conflicts with --bodies", "give one of the two")
    return bodies.read(values["bodies"])


def measure_of(request: HttpRequest, sample: Sequence[bodies.Body], values: Values) -> Measure:
    checksum = None if request.body is None else hashlib.sha256(request.body).hexdigest()
    return Measure(
        request=values["request"],
        headers=tuple(name for name, _ in values["header"]),
        body_sha256=bodies.checksum(sample) if sample else checksum,
        bodies=len(sample),
        finds_capacity=values["max_latency"] is not None,
    )
