"""Find the last match of a user's pattern in bounded time. Even `.*speed` takes quadratic time on a long line."""

import re
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from cpulaunch.errors import ParseError

_WHOLE_TEXT_SECONDS = 1.0  # and as much again for each million characters
_LINE_BY_LINE_SECONDS = 10.0
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][+-]?\d+|(?:[hm][\d.]+)+)?")


class Found(NamedTuple):
    text: str  # the first group that took part, or the whole match
    following: str  # the next few characters, which may name a unit


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The warnings of `re` are about later Pythons, and quote our source.
            return re.compile(pattern, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ParseError(f"{pattern[:60]!r} is not a regular expression: {error}", r"try '([\d.]+) req/s'") from None


def last_match(pattern: str, text: str, deadline: float) -> Found | None:
    """Return the last match in `text`, or None. Raise TimeoutError at `deadline`, on the monotonic clock."""
    regex = compiled(pattern)
    seconds = min(_WHOLE_TEXT_SECONDS * (1 + len(text) / 1e6), (deadline - time.monotonic()) / 2)
    try:
        return _within(seconds, lambda: _last(regex, text))
    except TimeoutError:
        # Progress bars are short lines once `\r` ends one, and the result is most often near the end.
        seconds = min(_LINE_BY_LINE_SECONDS, deadline - time.monotonic())
        if found := _within(seconds, lambda: _last_by_line(regex, text)):
            return found
        raise


def _last(regex: re.Pattern[str], text: str) -> Found | None:
    # `finditer` can run for minutes without checking for signals. Between two calls of `match`, Python always checks.
    match, position, length = None, 0, len(text)
    while position <= length:
        if here := regex.match(text, position):
            match, position = here, max(here.end(), position + 1)
        else:
            position += 1
    if not match:
        return None
    group = next((number for number in range(1, regex.groups + 1) if match[number] is not None), 0)
    start, end = match.span(group)
    # Widen a group at the edge of the match to the whole number, or `(\d+)` would read 1,200 as 1.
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


def _time_out(*_: object) -> None:
    raise TimeoutError


def _within(seconds: float, search: Callable[[], Found | None]) -> Found | None:
    """Return the result of `search`, or raise TimeoutError after `seconds`. Only the main thread can call this."""
    if seconds <= 0:
        raise TimeoutError
    with ExitStack() as undo:  # Later trials must inherit the signal state of the caller.
        undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, _time_out))
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            return search()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
