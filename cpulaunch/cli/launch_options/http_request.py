"""Read `--request`, `--body` and `--header`, which mean the same to a launch, `bench` and `tune`."""

import mimetypes
import os
import re
import shlex
from collections.abc import Sequence

from cpulaunch.cli import types
from cpulaunch.cli.base import Values, flag_of
from cpulaunch.core.http_request import HttpRequest
from cpulaunch.errors import LimitError, ParseError, UsageError

NAMES = "request", "body", "header"
_BODY_LIMIT = 64 << 20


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


class _Headers(types.Parsed):
    """A header. A variable holds one on each line, or quoted words as for any repeatable option."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        if not rv.lstrip().startswith(("'", '"')):
            return [line for line in rv.splitlines() if line.strip()]
        try:
            return shlex.split(rv)
        except ValueError:
            raise ParseError("cannot split CPULAUNCH_HEADER into words", "balance its quotes") from None


REQUEST = types.Parsed("'METHOD PATH'", _request_line)
HEADER = _Headers("'NAME: VALUE'", _header)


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


def read(values: Values) -> HttpRequest | None:
    """Return the request that the three options describe, if they are given."""
    if values.get("request") is None:
        for name in "body", "header":
            if values.get(name):
                raise UsageError(f"{flag_of(name)} needs --request", "add one, like --request 'POST /embed'")
        return None
    headers, body, given = {"Connection": "close"}, None, values.get("header", ())
    if values.get("body") is not None:
        body = _body(values["body"])
        headers["Content-Type"] = mimetypes.guess_type(values["body"])[0] or "application/octet-stream"
    headers.update(given)
    method, path = values["request"].split()
    encoded = {name: os.fsencode(value) for name, value in headers.items()}
    return HttpRequest(method, path, encoded, body, tuple(value for _, value in given))
