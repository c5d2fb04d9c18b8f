"""Read failed requests from the reports of load generators, most of which exit 0 whatever the server answers."""

import re

_FAILURES = (
    r"Non-2xx(?: or 3xx)? responses: +[1-9]\d*",  # wrk, wrk2, ab
    r"0 requests in \d.*",  # wrk, when nothing answered
    r"\(Connect: (?!0, Receive: 0, Length: \d+, Exceptions: 0\))\d.*",  # ab; answers may differ in length
    r"\[[45]\d\d\]\s+[1-9]\d* responses",  # hey, oha
    r"status codes: .* [1-9]\d* [45]xx.*",  # h2load
    r"1xx - .* [45]xx - [1-9].*",  # bombardier
    r"\S+ 2xx responses, [1-9]\S* non 2xx responses",  # autocannon
    r"Success +\[ratio\] +\d?\d\.\d+%",  # vegeta
    r"\W*http_req_failed\.*: +(?!0\.00%)\d.*",  # k6
)
_FAILURE = re.compile("|".join(_FAILURES))
_SOCKET_ERRORS = re.compile(r"Socket errors: connect (\d+), read (\d+), write (\d+), timeout (\d+)")
_LONGEST_LINE = 200


def _lines(output: str) -> list[str]:
    return [line.strip()[:_LONGEST_LINE] for line in output.splitlines()]


def failure(output: str) -> str | None:
    """Return the line that reports failed requests. An error page is quick to serve, and would count as speed."""
    for line in _lines(output):
        if _FAILURE.match(line):
            return " ".join(line.split())
    return None


def socket_errors(output: str) -> int:
    """Count wrk's. They add nothing to its rate, and a server that closes each connection causes them too."""
    matches = filter(None, map(_SOCKET_ERRORS.match, _lines(output)))
    return sum(int(count) for match in matches for count in match.groups())
