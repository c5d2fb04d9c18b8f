"""What a trial measures, and how a number is read from a program's output."""

import re
from collections.abc import Sequence
from math import inf, isfinite
from typing import NamedTuple

from cpulaunch.bench import matching
from cpulaunch.errors import TrialError

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "ms": 1.0, "s": 1e3}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Commas are taken for thousands only where they cannot be a decimal mark.
_GROUPED = re.compile(r"[0-9]{1,3}((,[0-9]{3})+\.[0-9]*|(,[0-9]{3}){2,})")
_TIME_UNIT = re.compile(r" ?(ns|us|µs|ms|s)(?![\w/])")
# The plain words after or before a pattern's group, as in `([\d.]+) req/s` and `Requests/sec: +([\d.]+)`.
_WORDS_AFTER = re.compile(r"\) *([^\W\d][\w/ -]*)[$,. ]*$")
_WORDS_BEFORE = re.compile(r"(?:\^|\.\*)? *([^\W\d][\w/ -]*)[:= ]*\(")


class Measure(NamedTuple):
    """Wall time, unless `metric` is given. With `client`, both are the client's."""

    metric: str | None = None
    lower_is_better: bool = False
    latency: str | None = None
    client: tuple[str, ...] = ()
    split_work: bool = False

    @property
    def title(self) -> str:
        return "metric" if self.metric else "wall time (s)"

    @property
    def is_rate(self) -> bool:
        return bool(self.metric) and not self.lower_is_better

    @property
    def unit(self) -> str:
        """What a value counts. For a metric, only its pattern can tell."""
        if not self.metric:
            return "s"
        plain = re.sub(r"(\\s| )[*+?]?", " ", self.metric[:200]).replace("\\/", "/").replace("\\b", "")
        words = _WORDS_AFTER.search(plain) or _WORDS_BEFORE.match(plain)
        return words[1].strip()[:24] if words else ""

    def score(self, value: float, workers: int) -> float:
        """Turn a value into a rate, so that higher is better and launches of different N compare."""
        if self.is_rate:
            return value
        if self.client or self.split_work:
            return 1 / value
        # Each worker does the whole job. A metric is the sum of their times, and the wall time covers them all at once.
        time_per_job = value / workers if self.metric else value
        return workers / time_per_job


class Sample(NamedTuple):
    """One trial."""

    value: float
    score: float
    latency: float | None = None
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    involuntary_switches: int = 0
    throttled_seconds: float = 0.0
    peak_pss_bytes: int | None = None
    latency_unit: str = ""
    socket_errors: int = 0


class Reading(NamedTuple):
    """A number from a program's output."""

    value: float
    time_unit: str  # empty if none was printed with it


def check_pattern(pattern: str) -> str:
    matching.compiled(pattern)
    return pattern


def without_colour(output: str) -> str:
    return _COLOUR.sub("", output)


def read_number(flag: str, pattern: str, output: str, who: str, deadline: float = inf) -> Reading:
    """Return the last match's first group, or the whole match. A latency's time unit is converted to milliseconds."""
    try:
        found = matching.last_match(pattern, without_colour(output).replace("\r\n", "\n"), deadline)
    except TimeoutError:
        message = f"{flag} {pattern!r} takes too long to search what {who} printed"
        raise TrialError(message, "begin the pattern with a fixed word or ^, or print less") from None
    if not found:
        raise TrialError(f"{flag} {pattern!r} matches nothing that {who} printed", "correct the pattern")
    text = found.text.strip()
    unit = _time_unit(text) if flag == "--latency" else ""
    digits = text.removesuffix(unit).strip()
    if _GROUPED.fullmatch(digits):
        digits = digits.replace(",", "")
    try:
        value = float(digits) * _MILLISECONDS.get(unit, 1)
    except ValueError:
        value = 0.0
    if not (isfinite(value) and 1e-100 < value < 1e100):
        message = f"{flag} {pattern!r} gives {text[:40]!r} for {who}, which is not a plain number above 0"
        raise TrialError(message, "put the first (group) around the number alone")
    if unit:
        return Reading(value, "ms")
    unit_after = _TIME_UNIT.match(found.following)
    return Reading(value, unit_after[1] if unit_after else "")


def _time_unit(text: str) -> str:
    for unit in _MILLISECONDS:  # "s" is the last of them, since it ends all the others
        if text.endswith(unit):
            return unit
    return ""


def read_outputs(
    measure: Measure, outputs: Sequence[tuple[str, str]], deadline: float
) -> tuple[float | None, Reading | None]:
    """Return the sum of the metric and the worst latency over (who, output) pairs."""
    values = []
    latencies = []
    for who, output in outputs:
        try:
            if measure.metric:
                values.append(read_number("--metric", measure.metric, output, who, deadline).value)
            if measure.latency:
                latencies.append(read_number("--latency", measure.latency, output, who, deadline))
        except TrialError as error:
            raise TrialError(error.message, error.hint, output) from None
    worst_latency = max(latencies, default=None)
    if not values:
        return None, worst_latency
    if measure.split_work and measure.lower_is_better:
        # A job that the workers divide is over when the slowest is.
        return max(values), worst_latency
    return sum(values), worst_latency
