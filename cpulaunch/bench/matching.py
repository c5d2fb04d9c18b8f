"""Find the last match of a user's pattern in bounded time.

An ordinary pattern such as `.*speed (\\d+)` takes quadratic time on one long line. `re` has no time limit and may
not heed signals, so each search runs in a forked process that a timer ends.
"""

import json
import os
import re
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cpulaunch.errors import ParseError

_WHOLE_TEXT_SECONDS = 1.0
_LINE_BY_LINE_SECONDS = 10.0
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][+-]?\d+|(?:[hm][\d.]+)+)?")


class Found(NamedTuple):
    text: str  # the first group that took part, or the whole match
    following: str  # the next few characters, which may name a unit


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about later Pythons, and quote our source.
            return re.compile(pattern, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ParseError(f"{pattern[:60]!r} is not a regular expression: {error}", r"try '([\d.]+) req/s'") from None


def last_match(pattern: str, text: str, deadline: float) -> Found | None:
    """Raise TimeoutError if there is no answer by `deadline`, on the monotonic clock."""
    regex = compiled(pattern)
    try:
        return _within(min(_WHOLE_TEXT_SECONDS, (deadline - time.monotonic()) / 2), lambda: _last(regex, text))
    except TimeoutError:
        # Progress bars are short lines once `\r` ends one, and the result is most often near the end.
        seconds = min(_LINE_BY_LINE_SECONDS, deadline - time.monotonic())
        if found := _within(seconds, lambda: _last_by_line(regex, text)):
            return found
        raise


def _last(regex: re.Pattern[str], text: str) -> Found | None:
    matches = deque(regex.finditer(text), maxlen=1)
    if not matches:
        return None
    match = matches[0]
    group = next((number for number in range(1, regex.groups + 1) if match[number] is not None), 0)
    start, end = match.span(group)
    # Where the pattern says nothing of what adjoins its group, that may hold just the 1 of 1,200.
    for number in _NUMBER.finditer(text, max(0, start - 32), end + 32):
        if number.start() <= start < end <= number.end():
            start = number.start() if start == match.start() else start
            end = number.end() if end == match.end() else end
    return Found(text[start:end], text[end : end + 16])


def _last_by_line(regex: re.Pattern[str], text: str) -> Found | None:
    for line in reversed(text.splitlines()):
        if found := _last(regex, line):
            return found
    return None


def _within(seconds: float, search: Callable[[], Found | None]) -> Found | None:
    if seconds <= 0:
        raise TimeoutError
    reader, writer = os.pipe()
    with open(reader, "rb") as answers, open(writer, "wb") as answer:
        pid = os.fork()
        if pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
                signal.setitimer(signal.ITIMER_REAL, seconds)
                answer.write(json.dumps(search()).encode())
                answer.flush()
            finally:
                os._exit(0)
        try:
            answer.close()
            fields = json.loads(answers.read())
        except json.JSONDecodeError:
            raise TimeoutError from None
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return Found(*fields) if fields else None
