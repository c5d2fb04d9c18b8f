"""The options of the built-in client, and `--max-latency`."""

import hashlib
import mimetypes
import os
import re
from typing import Any

from cpulaunch.bench.load.http_load import Request
from cpulaunch.bench.measure import MILLISECONDS, Measure
from cpulaunch.cli import types
from cpulaunch.cli.base import Option, Values, flag_of
from cpulaunch.errors import LimitError, ParseError, UsageError

_BODY_LIMIT = 64 << 20
_READ_FROM_OUTPUT = "client", "metric", "latency", "lower_is_better", "split_work"


def _request_line(text: str) -> str:
    found = re.fullmatch(r"\s*([A-Za-z]{1,20})\s+(/[!-~]{0,8000})\s*", text)
    if not found:
        hint = "write it like 'POST /embed', with no host, and with %20 for a space"
        raise ParseError(f"{text[:60]!r} is not a method and a path", hint)
    return f"{found[1].upper()} {found[2]}"


def _header(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"\s*([\w!#$%&'*+.^`|~-]+) *:([^\r\n]*)\s*", text, re.ASCII)
    if not found:  # The value is not shown, since it may be a secret.
        raise ParseError("that is not one header", "write it like 'Content-Type: application/json'")
    return found[1].title(), found[2].strip()


def _milliseconds(text: str) -> float:
    found = re.fullmatch(r"\s*(\d{0,9}\.?\d{1,9}(?:e-?\d)?) *([^\d\s]*)\s*", text.lower())
    if not found or not float(found[1]) or (found[2] or "ms") not in MILLISECONDS:
        raise ParseError(f"{text[:40]!r} is not a time above 0", "write it like 200ms or 1.5s")
    return float(found[1]) * MILLISECONDS[found[2] or "ms"]


def options() -> list[Option]:
    def option(flag: str, text: str, metavar: str, **details: Any) -> Option:
        return Option(flag, help=text, heading="Load a server", metavar=metavar, **details)

    request, header = types.Parsed("request", _request_line), types.Parsed("header", _header)
    time = types.Parsed("time", _milliseconds)
    return [
        option("--request", "Measure this request, sent at random times.", "'METHOD PATH'", type=request),
        option("--body", "Send this file with it.", "FILE", type=types.PATH),
        option("--header", "Send this header with it. Repeatable.", "'NAME: VALUE'", type=header, multiple=True),
        option("--max-latency", "Find the highest rate with this p99, or limit --latency.", "TIME", type=time),
    ]


def _body(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            body = file.read(_BODY_LIMIT + 1)
    except OSError as error:
        raise UsageError(
            f"--body: cannot read {path[:60]!r}: {error.strerror}", "name a file that holds the body"
        ) from None
    if len(body) > _BODY_LIMIT:
        raise LimitError(f"--body {path!r} is past the limit of {_BODY_LIMIT >> 20} MiB", "send a smaller one")
    return body


def read_request(values: Values) -> Request | None:
    if values["request"] is None:
        for name in "body", "header":
            if values[name]:
                raise UsageError(f"{flag_of(name)} belongs to a request", "add one, like --request 'POST /embed'")
        if values["max_latency"] and not values["latency"]:
            raise UsageError("--max-latency has nothing to limit", "add --request 'METHOD PATH', or --latency REGEX")
        return None
    for name in _READ_FROM_OUTPUT:
        if values[name]:
            raise UsageError(f"--request measures by itself, and conflicts with {flag_of(name)}", "give one of the two")
    headers, body = {"Connection": "close"}, None
    if values["body"] is not None:
        body = _body(values["body"])
        headers["Content-Type"] = mimetypes.guess_type(values["body"])[0] or "application/octet-stream"
    headers.update(values["header"])
    method, path = values["request"].split()
    return Request(method, path, {name: os.fsencode(value) for name, value in headers.items()}, body)


def measure_of(request: Request, values: Values) -> Measure:
    return Measure(
        request=values["request"],
        headers=tuple(name for name, _ in values["header"]),
        body_sha256=None if request.body is None else hashlib.sha256(request.body).hexdigest(),
        finds_capacity=values["max_latency"] is not None,
    )
