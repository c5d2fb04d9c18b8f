"""Read the reports of load generators, most of which exit 0 whatever the server answers."""

import re
from typing import NamedTuple

_FAILURES = (
    r"Non-2xx(?: or 3xx)? responses: +[1-9]\d*",  # wrk, wrk2, ab
    r"0 requests in \d.*",  # wrk, when nothing answered
    r"Socket errors: connect (?!0, read 0, write 0,)\d.*",  # wrk
    r"\(Connect: (?!0, Receive: 0, Length: 0, Exceptions: 0\))\d.*",  # ab counts a dropped connection under Length
    r"Total transferred: +0 bytes",  # ab, when every connection was dropped
    r"\[[345]\d\d\]\s+[1-9]\d* responses",  # hey, oha
    r"status codes: .* [1-9]\d* [45]xx.*",  # h2load
    r"requests: \d+ total, .* [1-9]\d* (?:failed|errored|timeout).*",  # h2load
    r"1xx - .* [45]xx - [1-9].*|others - [1-9]\d*",  # bombardier
    r"\S+ 2xx responses, [1-9]\S* non 2xx responses|[1-9]\S* errors \(\S+ timeouts\)",  # autocannon
    r"Success +\[ratio\] +\d?\d\.\d+%",  # vegeta
    r"\W*http_req_failed\.*: +(?!0\.00%)\d.*",  # k6
)
_FAILURE = re.compile("|".join(_FAILURES))
# Under hey's and oha's "Error distribution". oha also lists there the requests that were under way when time was up.
_LISTED_ERROR = re.compile(r"\[[1-9]\d*\]\s+(?!aborted due to deadline|\d+ responses)\S.*")
_TIMEOUTS = re.compile(r"Socket errors: .* timeout (\d+)")
_ANSWERS = re.compile(
    r"(\d+) requests in \d|Complete requests: +(\d+)|\[200\]\s+(\d+) responses|Requests +\[total.*\] +(\d+),"
)
_LONGEST_LINE = 200


class Report(NamedTuple):
    """A report holds the counts that were read from the output of a known load generator."""

    failure: str | None  # the line that reports failed requests
    answers: int | None
    timeouts: int  # answers that wrk leaves out of its percentiles


def read(output: str) -> Report:
    lines = [line.strip()[:_LONGEST_LINE] for line in output.splitlines()]
    errors = lines[lines.index("Error distribution:") :] if "Error distribution:" in lines else []
    failures = [*filter(_FAILURE.match, lines), *filter(_LISTED_ERROR.match, errors)]
    counts = [int(found[found.lastindex or 0]) for found in map(_ANSWERS.match, lines) if found]
    timeouts = sum(int(found[1]) for found in map(_TIMEOUTS.match, lines) if found)
    return Report(" ".join(failures[0].split()) if failures else None, counts[-1] if counts else None, timeouts)
