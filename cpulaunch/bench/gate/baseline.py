"""Compare a run with the earlier runs ("nights") in a baseline, and say what could not be compared."""

from collections.abc import Iterator, Mapping, Sequence
from math import log
from typing import NamedTuple

from cpulaunch.bench import history, statistics
from cpulaunch.bench.gate import trend
from cpulaunch.bench.gate.trend import Level, Trend
from cpulaunch.bench.history import Night
from cpulaunch.bench.results import Comparison, Results
from cpulaunch.core.model import Note

# The noise between nights that is assumed at first. A slow night slows all arms, so their ratios are steadier.
_SPEED_NOISE = 0.05
_RATIO_NOISE = 0.015
_LATENCY_NOISE = 3  # times as much
# How often each kind of check may give a false alarm. Together that is under 2% of nights.
_SPEED_TAIL = 0.004
_FIRST_SPEED_TAIL = 0.013  # One earlier night says so little that a stricter check would miss a loss of 25%.
_RATIO_TAIL = 0.004
_DRIFT_TAIL = 0.001
_NEW_BASELINE = "this run's --json can be the next baseline"


class Baseline(NamedTuple):
    """The part of an earlier run's JSON that a comparison needs."""

    nights: list[Night]  # its own history, and then itself
    command: list[str]
    options: Mapping[str, Sequence[str]] = {}
    complete: bool = True
    unit: str = ""  # of time, after its metric
    percentile: int | None = None


def compare(results: Results, baseline: Baseline, max_regression: float) -> tuple[list[Comparison], list[Note]]:
    """Return the comparisons with the baseline, and notes on them. A loss counts only beyond the limit and noise."""
    tonight, nights = results.night(), baseline.nights
    comparisons = list(_checks(tonight, nights, max_regression, 1))
    timed = {one.arm for one in comparisons if one.kind == "speed"}
    notes = [*_reasons_not_compared(tonight, nights[-1], timed), *_caveats(results, baseline)]
    if tonight.by_latency().arms and not nights[-1].by_latency().arms:
        message = "the baseline has no latency that was read in the same way, so latency was not compared with it"
        notes.append(Note("no-latency", message, _NEW_BASELINE, warning=True))
    limit = statistics.fall_of_inverse(max_regression)
    by_latency = _checks(tonight.by_latency(), [night.by_latency() for night in nights], limit, _LATENCY_NOISE)
    comparisons += [one._replace(measure="latency") for one in by_latency]
    if not comparisons:
        notes.append(Note("no-comparison", "nothing was compared with the baseline", _NEW_BASELINE, warning=True))
    elif any(len(arm.scores) < 2 for night in (tonight, nights[-1]) for arm in night.arms.values()):
        message = "one round cannot show how noisy the trials are, so only a large regression would be caught"
        notes.append(Note("one-round", message, "use --rounds 2 or more", warning=True))
    return comparisons, notes


def _checks(tonight: Night, nights: Sequence[Night], limit: float, noisiness: float) -> Iterator[Comparison]:
    yield from _ratios(tonight, nights, limit, noisiness * _RATIO_NOISE)
    for name in tonight.arms:
        yield from _speed(name, tonight, nights, limit, noisiness * _SPEED_NOISE)


def _level(night: Night, name: str, against: str | None = None) -> Level:
    scores = night.arms[name].scores
    if against is None:
        return trend.level([log(score) for score in scores], night.regressed)
    return trend.level(statistics.log_ratios(scores, night.arms[against].scores), night.regressed)


def _ratios(tonight: Night, nights: Sequence[Night], limit: float, noise: float) -> Iterator[Comparison]:
    """Compare each arm's ratio to the reference, which means something even on another machine."""
    common = [name for name in tonight.arms if name in nights[-1].arms]
    for name in common[1:]:
        reference = common[0]
        alike = [night for night in history.comparable(nights, tonight, name) if night.has_same(reference, tonight)]
        past = Trend([_level(night, name, reference) for night in alike or nights[-1:]], noise)
        # Each further comparison is one more chance of a false alarm, so they divide the tail among them.
        change = past.change(_level(tonight, name, reference), _RATIO_TAIL / (len(common) - 1))
        yield Comparison(name, reference, change, change.is_loss(limit), "ratio", len(past.recent), past.noise)


def _speed(name: str, tonight: Night, nights: Sequence[Night], limit: float, noise: float) -> Iterator[Comparison]:
    alike = history.comparable(nights, tonight, name)
    if not alike:
        return
    past = Trend([_level(night, name) for night in alike], noise)
    now = _level(tonight, name)
    # Noise between nights hits all arms alike, so only an arm's own noise adds to the chance of a false alarm.
    own_part = now.variance / (now.variance + past.noise**2)
    chances = round(1 + (len(tonight.arms) - 1) * own_part, 1)
    tail = _FIRST_SPEED_TAIL if len(alike) == 1 else _SPEED_TAIL
    change = past.change(now, tail / chances)
    yield Comparison(name, None, change, change.is_loss(limit), "speed", len(past.recent), past.noise)
    if drifted := past.drift(now, _DRIFT_TAIL / chances):
        drift, nights_ago = drifted
        has_recovered = change.low > 1  # Tonight is clearly better than the slow nights before it.
        yield Comparison(name, None, drift, drift.is_loss(limit) and not has_recovered, "drift", nights_ago, past.noise)


def _reasons_not_compared(tonight: Night, last: Night, timed: set[str]) -> Iterator[Note]:
    """Say why an arm, or its speed, was not compared with the baseline's. `timed` are those whose speed was."""
    common = [name for name in tonight.arms if name in last.arms]

    def consequence(names: Sequence[str]) -> str:
        untimed = [name for name in names if name not in timed]
        if not timed:
            return "so speed was not compared"
        if untimed:
            return f"so the speed of {', '.join(untimed)} was not compared"
        return "so speed was compared only with the earlier nights that match"

    if differences := history.machine_differences(last.machine, tonight.machine):
        message = f"the baseline is from another kind of machine ({'; '.join(differences)}), {consequence(common)}"
        hint = "use --against-ref to compare two versions on one machine"
        yield Note("other-machine", message, hint, warning=True)
    if list(last.client) != list(tonight.client):
        message = f"the baseline had another client or request, {consequence(common)}"
        yield Note("other-client", message, _NEW_BASELINE, warning=True)
    if resized := [name for name in common if not last.has_same(name, tonight)]:
        message = f"the baseline ran {', '.join(resized)} with another number of workers, {consequence(resized)}"
        yield Note("other-launch", message, _NEW_BASELINE, warning=True)
    if added := [name for name in tonight.arms if name not in common]:
        message = f"the baseline has no arm named {', '.join(added)}, {consequence(added)}"
        yield Note("new-arm", message, _NEW_BASELINE, warning=True)
    if missing := [name for name in last.arms if name not in common]:
        message = f"only the baseline has {', '.join(missing)}, which was not compared"
        yield Note("missing-arm", message, "run the same arms, under the same names", warning=True)


def _caveats(results: Results, baseline: Baseline) -> Iterator[Note]:
    """Yield a note for each thing that weakens the comparisons, such as an incomplete baseline."""
    if not baseline.complete:
        message = "the baseline is incomplete: its run ended early, and the rounds that it lacks were not compared"
        yield Note("incomplete-baseline", message, _NEW_BASELINE, warning=True)
    if list(results.command) != baseline.command:
        yield Note("other-command", "the baseline ran another command", "if the work changed, make a new baseline")
    now = {name: sorted(arm.options) for name, arm in results.arms.items()}
    if changed := [name for name, then in baseline.options.items() if name in now and now[name] != sorted(then)]:
        yield Note("other-options", f"the baseline ran {', '.join(changed)} with other launch options")
    if baseline.nights[-1].regressed:
        message = "the baseline was itself a regression, and its speed is now the standard"
        hint = "to keep the old standard, give --baseline the last result that passed"
        yield Note("accepted", message, hint, warning=True)
