"""The health check over HTTP. grpc_check.py has the same names."""

import re

from cpulaunch.serving.exchange import http_get, without_interim_answers

NAME, ACTION = "HTTP", "GET"
CLOSES_AFTER_ANSWER = True  # The rest is then read, since closing early would put a reset in the server's log.
request = http_get


def read(answer: bytes) -> tuple[bool, str] | None:
    """Return whether the server is healthy and what it said, or None if it has yet to say."""
    status = re.match(rb"HTTP/1\.[01] (101|[02-9][0-9]{2})", without_interim_answers(answer))
    return status and (status[1].startswith(b"2"), f"status {int(status[1])}")
