"""Find the highest request rate that a server sustains. The load is passed in, so that tests can simulate it."""

from collections.abc import Callable, Sequence
from math import ceil, exp, inf, log, sqrt
from random import Random
from statistics import fmean, median, pvariance
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.errors import TrialError

TRIAL_SECONDS = 45.0  # of a search for the capacity, unless it is precise sooner or the budget is short
_FEWEST_STEPS, _MOST_STEPS = 3, 16
_PRECISE_AFTER, _PRECISE = 5, 1.05
_LIMITS_IN_A_STEP = 30  # A queue takes about this long to fill to its usual length.
_KEEPS_UP, _OVERLOADED = 0.95, 0.8
_LONGEST_MOVE, _LEAST_FIRST_MOVE = 1.4, 1.2
_NEAR = 1.15
_FAR = 4.0  # times the limit; a latency beyond says no more than that the rate is too high
_USUAL_SLOPE, _WEIGHT_OF_USUAL_SLOPE = 3.0, 0.02  # of log latency against log rate
_FAILING = "check --request, its bodies and --header, and the server's output"


class Step(NamedTuple):
    """A step is the result of sending requests at one rate. Times are in seconds."""

    rate: float
    latencies: Sequence[float]  # sorted; infinite for a request that failed
    served: float  # good answers a second
    failure: str = ""  # of the first request that failed
    answer: str = ""  # the start of its body
    client_bound: bool = False

    @property
    def failed(self) -> int:
        return self.latencies.count(inf)


class Offer(NamedTuple):
    """An offer asks for `requests` requests at a mean `rate`. Sending stops once a tenth are slower than `limit`."""

    rate: float
    requests: int
    limit: float = inf
    percentile: int | None = None  # to show; None for a step that only prepares
    is_even: bool = False

    def arrivals(self, generator: Random) -> list[float]:
        """Return the time at which each request is due: evenly spaced, or else at random."""
        if self.is_even:
            return [index / self.rate for index in range(self.requests)]
        # Given their number, Poisson arrivals are uniform.
        return sorted(generator.random() * self.requests / self.rate for _ in range(self.requests))


class Goal(NamedTuple):
    """A goal gives the latency limit of a search for the capacity, and the time that the search may take."""

    limit: float | None
    seconds: float  # No step starts that would end later, unless there are too few steps.
    most_seconds: float
    percentile: int | None = None  # the first trial chooses it for all
    is_for_sizing: bool = False  # A sizing also needs the highest throughput, and the latency with no load.


class Outcome(NamedTuple):
    rate: float
    latency: float | None  # without a limit, at half that rate; with one, only if no rate held
    percentile: int | None = None
    requests: int | None = None  # behind that percentile
    interval: tuple[float, float] | None = None
    client_bound: bool = False
    throughput: float | None = None  # the most answers a second, at any latency
    unloaded_latency: float | None = None  # of requests that are sent one by one, if no rate held
    bodies_sent: int = 0
    bodies_repeated: int = 0


Load = Callable[[Offer], Step]


def measure(load: Load, goal: Goal, workers: int, clock: Callable[[], float]) -> Outcome:
    began = clock()
    idle = _warm_up(load, workers, clock)
    if goal.limit is not None and idle > goal.limit:
        return Outcome(1 / idle / _FAR, idle, unloaded_latency=idle)
    overload = _overload(load, 1.5 / idle, max(0.5, 5 * idle))
    if goal.limit is None:
        return _throughput(load, goal, overload.served, idle)
    if goal.is_for_sizing:
        overload = _overload(load, 1.5 * overload.served, max(goal.seconds / 10, 10 * idle), growth=1.5)
    # Queueing theory's answer for one worker of constant speed is a good place to start.
    rate = overload.served * max(0.45, min(0.85, 1 - 2.5 * idle / goal.limit))
    outcome = _capacity(load, goal, goal.limit, rate, lambda: clock() - began)
    if not goal.is_for_sizing:
        return outcome
    if outcome.latency:
        percent = outcome.percentile or 99
        alone = _one_by_one(load, statistics.requests_for(percent), goal.seconds / 4, clock)
        outcome = outcome._replace(unloaded_latency=statistics.percentile(sorted(alone), percent))
    return outcome._replace(throughput=overload.served)


def served(rate: float, arrivals: Sequence[float], answers: Sequence[float]) -> float:
    """Return the good answers a second. Only the middle 80% of the times count, so that stragglers change nothing."""

    def span(times: Sequence[float]) -> float:
        return statistics.percentile(times, 90) - statistics.percentile(times, 10)

    if len(answers) < 2 or not span(answers):
        return 0.0
    return rate * len(answers) / len(arrivals) * min(1.0, span(arrivals) / span(answers))


def _require_success(step: Step) -> None:
    if step.failure:
        when = "when sent one by one" if step.rate == inf else f"at {step.rate:,.1f} a second"
        message = f"{step.failed} of {len(step.latencies)} requests failed {when} ({step.failure})"
        raise TrialError(message, _FAILING, step.answer)


def _one_by_one(load: Load, most_requests: int, seconds: float, clock: Callable[[], float]) -> list[float]:
    """Send at least three requests, each after the answer to the last, and return their latencies."""
    deadline, latencies = clock() + seconds, list[float]()
    while len(latencies) < 3 or (len(latencies) < most_requests and clock() < deadline):
        step = load(Offer(inf, 1))
        _require_success(step)
        latencies += step.latencies
    return latencies


def _warm_up(load: Load, workers: int, clock: Callable[[], float]) -> float:
    """Warm the server up, and return its latency when it is idle."""
    latencies = _one_by_one(load, 16 + 4 * workers, 10, clock)
    return median(latencies[len(latencies) // 2 :])


def _overload(load: Load, rate: float, seconds: float, growth: float = 2.0) -> Step:
    """Raise the rate until the answers fall behind. Even arrivals show the throughput with less noise."""
    while True:
        step = load(Offer(rate, max(20, ceil(rate * seconds)), is_even=True))
        if not step.served:
            _require_success(step)
        if step.served < _OVERLOADED * rate or step.client_bound:
            return step
        rate *= growth


def _percentile(goal: Goal, affordable_requests: float) -> int:
    return goal.percentile or statistics.supported_percentile(max(20, int(affordable_requests)))


def _throughput(load: Load, goal: Goal, rough: float, idle: float) -> Outcome:
    top = _overload(load, 1.5 * rough, max(2.0, 10 * idle), growth=1.5)
    percent = _percentile(goal, top.served / 2 * goal.seconds / 4)
    count = statistics.requests_for(percent)
    half = load(Offer(top.served / 2, count, percentile=percent))
    _require_success(half)
    return Outcome(
        top.served, statistics.percentile(half.latencies, percent), percent, count, client_bound=top.client_bound
    )


def _capacity(load: Load, goal: Goal, limit: float, rate: float, elapsed: Callable[[], float]) -> Outcome:
    """Search for the rate at which the latency meets the limit. The moves shrink each time that they cross it."""
    curve = _Curve(limit, _percentile(goal, rate * goal.most_seconds / (_FEWEST_STEPS + 1)))
    requests, crossings = statistics.requests_for(curve.percent), 0
    steps: list[Step] = []
    while len(steps) < _MOST_STEPS:
        seconds = max(requests / rate, min(_LIMITS_IN_A_STEP * limit, goal.seconds / _PRECISE_AFTER))
        has_enough = len(steps) >= _FEWEST_STEPS and (crossings or elapsed() > 2 * goal.seconds)
        is_unknown = len(steps) < _FEWEST_STEPS and not any(map(curve.holds, steps))
        if steps and elapsed() + seconds > (goal.seconds if has_enough else goal.most_seconds * (1 + is_unknown)):
            if is_unknown:
                raise TrialError("there was no time to find a rate that holds", "raise --timeout, or tune's --budget")
            break
        steps.append(load(Offer(rate, max(requests, int(rate * seconds)), limit, curve.percent)))
        crossings += len(steps) > 1 and curve.holds(steps[-1]) != curve.holds(steps[-2])
        bounds = curve.interval(steps) if crossings and len(steps) >= _PRECISE_AFTER else None
        if bounds and bounds[1] / bounds[0] < _PRECISE**2:
            break
        excess = curve.excess(steps[-1])
        move = min(
            log(_LONGEST_MOVE), max(0.4 * abs(excess) / (1 + crossings), 0 if crossings else log(_LEAST_FIRST_MOVE))
        )
        rate *= exp(-move if excess > 0 else move)

    missed = [step for step in steps if not curve.holds(step)]
    client_bound = 2 * sum(step.client_bound for step in missed) > len(missed)
    if found := curve.estimate(steps):
        return Outcome(
            found, None, curve.percent, sum(len(step.latencies) for step in steps), curve.interval(steps), client_bound
        )
    lowest = min(steps, key=lambda step: step.rate)
    _require_success(next((step for step in sorted(steps) if step.failure), lowest))
    return Outcome(lowest.rate / _LONGEST_MOVE, curve.tail(lowest), curve.percent, client_bound=client_bound)


class _Curve(NamedTuple):
    """A curve estimates latency against rate from a few noisy steps."""

    limit: float
    percent: int

    def tail(self, step: Step) -> float:
        return statistics.percentile(step.latencies, self.percent)

    def excess(self, step: Step) -> float:
        """Return log(latency / limit) for a step. A step whose queue keeps growing counts as over the limit."""
        if step.failure:
            return log(_FAR)
        least = 2.0 if step.served < _KEEPS_UP * step.rate else 1 / _FAR
        return log(min(_FAR, max(least, self.tail(step) / self.limit)))

    def holds(self, step: Step) -> bool:
        return self.excess(step) <= 0

    def estimate(self, steps: Sequence[Step]) -> float | None:
        """Return the rate at which the latency reaches the limit, or None if no step stayed within it."""
        # Fit a line, then pool the requests of the steps near its crossing, since one step's p99 tends to be low.
        failing = min((step.rate for step in steps if step.failure), default=inf)
        held = [step.served for step in steps if self.holds(step) and step.rate < failing]
        if not held:
            return None
        ceiling = max(held) * (1.03 if failing == inf else 1)
        rates, excesses = [log(step.rate) for step in steps], [self.excess(step) for step in steps]
        middle = fmean(rates)
        joint = sum((rate - middle) * excess for rate, excess in zip(rates, excesses, strict=True))
        spread = len(rates) * pvariance(rates) + _WEIGHT_OF_USUAL_SLOPE
        slope = max(1.0, (joint + _WEIGHT_OF_USUAL_SLOPE * _USUAL_SLOPE) / spread)
        crossing = min(ceiling, exp(middle - fmean(excesses) / slope))
        near = [step for step in steps if 1 / _NEAR < step.rate / crossing < _NEAR]
        pooled = sorted(one * (crossing / step.rate) ** slope for step in near for one in step.latencies)
        correction = (self.limit / statistics.percentile(pooled, self.percent)) ** (1 / slope) if pooled else 1.0
        return min(ceiling, crossing * max(1 / _NEAR, min(_NEAR, correction)))

    def interval(self, steps: Sequence[Step]) -> tuple[float, float] | None:
        """Return a 95% interval for the estimate, from how far it moves as each step is left out (a jackknife)."""
        whole = self.estimate(steps)
        parts = [self.estimate([other for other in steps if other is not step]) for step in steps]
        if not whole or len(steps) < _FEWEST_STEPS:
            return None
        logs = [log(part or whole / _LONGEST_MOVE) for part in parts]
        margin = statistics.t_quantile(statistics.TAIL, len(logs) - 1) * sqrt((len(logs) - 1) * pvariance(logs))
        return whole / exp(margin), whole * exp(margin)
