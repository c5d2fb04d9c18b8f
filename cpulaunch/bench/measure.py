"""What a trial measures, and how a number is read from a program's output."""

import re
from collections.abc import Iterable, Sequence
from math import inf, isfinite
from typing import Any, NamedTuple

from cpulaunch.bench import matching, statistics
from cpulaunch.errors import TrialError

_SPELLINGS = {
    1e-6: "ns nanosecond nanoseconds",
    1e-3: "us µs μs usec microsecond microseconds",
    1.0: "ms msec msecs millisecond milliseconds",
    1e3: "s sec secs second seconds",
    6e4: "m min mins minute minutes",
    3.6e6: "h hour hours",
}
MILLISECONDS = {unit: size for size, units in _SPELLINGS.items() for unit in units.split()}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Commas are taken for thousands only where they cannot be a decimal mark.
_GROUPED = re.compile(r"[0-9]{1,3}((,[0-9]{3})+\.[0-9]*|(,[0-9]{3}){2,})")
_TIME_UNIT = re.compile(rf" *({'|'.join(MILLISECONDS)})(?![\w/])")
_PERCENTILE = re.compile(r"(?<![\d.{,])9\d(?:\.\d+)?(?![\d}])")
# The plain words after or before a pattern's group, as in `([\d.]+) req/s` and `Requests/sec: +([\d.]+)`.
_WORDS_AFTER = re.compile(r"\) *([^\W\d][\w/ -]*)[$,. ]*$")
_WORDS_BEFORE = re.compile(r"(?:\^|\.\*)? *([^\W\d][\w/ -]*)[:= ]*\(")


class Measure(NamedTuple):
    """A measure says what a trial records: wall time, the `metric` in its output, or the rate of a `request`."""

    metric: str | None = None
    lower_is_better: bool = False
    latency: str | None = None
    client: tuple[str, ...] = ()
    split_work: bool = False
    request: str | None = None  # of the built-in client, as `POST /embed`
    headers: tuple[str, ...] = ()  # their names alone, since a value may be a secret
    body_sha256: str | None = None
    finds_capacity: bool = False
    bodies: int = 0  # how many --bodies holds

    @property
    def name(self) -> str:
        if self.request:
            return "capacity" if self.finds_capacity else "throughput"
        return "metric" if self.metric else "wall time"

    @property
    def has_client(self) -> bool:
        return bool(self.client or self.request)

    @property
    def percentile(self) -> float | None:
        """Return the percentile that the `--latency` pattern names, as in `p95` or `99%`."""
        named = _PERCENTILE.search((self.latency or "").replace("\\.", "."))
        return float(named[0]) if named else None

    @property
    def is_rate(self) -> bool:
        return bool(self.request or self.metric) and not self.lower_is_better

    @property
    def unit(self) -> str:
        """Return the unit of a value. A metric's unit is guessed from the words in its pattern."""
        if not self.metric:
            return "requests/s" if self.request else "s"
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
    """A sample holds the measurements of one trial."""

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
    unit: str = ""  # a unit of time that followed the metric
    percentile: float | None = None  # of the latency or the capacity, where known
    requests: int | None = None  # behind that percentile
    over_limit: bool = False  # for a reason that the latency need not show: timeouts, or no rate that held
    other_load: float = 0.0
    client_bound: bool = False
    capacity: float | None = None
    capacity_interval: tuple[float, float] | None = None
    steps: tuple[dict[str, Any], ...] = ()
    remote_files: tuple[str, ...] = ()  # the mapped files that a worker read from another node
    throughput: float | None = None  # the most answers a second, under `tune --rate`
    unloaded_latency: float | None = None  # of requests that were sent one by one, if no rate held
    bodies_sent: int = 0
    bodies_repeated: int = 0

    @property
    def has_too_few_requests(self) -> bool:
        return bool(self.percentile and self.requests and self.requests < statistics.requests_for(self.percentile))


class Reading(NamedTuple):
    """A number from a program's output."""

    value: float
    time_unit: str  # empty if none was printed with it


def check_pattern(pattern: str) -> str:
    return matching.compiled(pattern).pattern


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
    digits = re.sub(rf"{_TIME_UNIT.pattern}$", "", text) if flag == "--latency" else text
    printed = _TIME_UNIT.match(text[len(digits) :] + found.following)
    unit = printed[1] if printed else ""
    try:
        value = float(digits.replace(",", "") if _GROUPED.fullmatch(digits) else digits)
    except ValueError:
        value = 0.0
    if not (isfinite(value) and 1e-100 < value < 1e100):
        message = f"{flag} {pattern!r} gives {text[:40]!r} for {who}, which is not a plain number above 0"
        raise TrialError(message, "put the first (group) around the number alone, and print it like 1200.5")
    return Reading(value * MILLISECONDS[unit], "ms") if unit and flag == "--latency" else Reading(value, unit)


def read_outputs(
    measure: Measure, outputs: Sequence[tuple[str, str]], deadline: float
) -> tuple[Reading | None, Reading | None]:
    """Return the sum of the metric and the worst latency over (who, output) pairs."""
    values = []
    latencies = []
    for who, output in outputs:
        try:
            if measure.metric:
                values.append(read_number("--metric", measure.metric, output, who, deadline))
            if measure.latency:
                latencies.append(read_number("--latency", measure.latency, output, who, deadline))
        except TrialError as error:
            raise TrialError(error.message, error.hint, output) from None
    require_units_or_none(one.time_unit for one in latencies)
    worst_latency = max(latencies, default=None)
    if not values:
        return None, worst_latency
    require_one_unit(one.time_unit for one in values)
    if measure.split_work and measure.lower_is_better:
        # A job that the workers divide is over when the slowest is.
        return max(values), worst_latency
    return Reading(sum(one.value for one in values), values[0].time_unit), worst_latency


def require_units_or_none(latency_units: Iterable[str]) -> None:
    if len(set(latency_units)) > 1:
        message = "--latency is printed now with a known unit of time, and now without"
        raise TrialError(message, "print it in ms or s each time")


def require_one_unit(units: Iterable[str]) -> None:
    """Raise TrialError if the units of time differ. A metric is not converted, so 1.2 s would beat 900 ms."""
    found = {MILLISECONDS[unit]: unit for unit in units if unit in MILLISECONDS}
    if len(found) > 1:
        message = f"--metric is printed now in {' and now in '.join(found.values())}"
        raise TrialError(message, "print it in one unit, or read it with --latency, which converts")
