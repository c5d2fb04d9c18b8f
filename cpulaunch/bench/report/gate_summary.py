"""What every report says about `--baseline` and `--against`."""

from math import ceil

from cpulaunch.bench import history
from cpulaunch.bench.history import Night
from cpulaunch.bench.report import summary, tuning
from cpulaunch.bench.report.summary import Table
from cpulaunch.bench.results import Comparison, Results
from cpulaunch.core.model import counted

_BAR_WIDTH = 10
_HUGE_RISE = 1000  # in percent


def headlines(results: Results) -> list[str]:
    """Return the verdicts: which launch wins, and whether the gate is passed."""
    if results.verb == "tune":
        return tuning.answer(results)
    lines = []
    if not results.older_arms:  # With two versions, the gate's verdict already says which is faster.
        lines.append(summary.verdict(results))
    if capacity := summary.capacity_verdict(results):
        lines.append(capacity)
    if results.max_regression is not None:
        lines.append(_verdict(results))
    return list(dict.fromkeys(lines))


def _verdict(results: Results) -> str:
    if not results.complete:
        return "not compared: the run ended early"
    if regressions := [one for one in results.comparisons if one.regressed]:
        worst = min(regressions, key=lambda one: one.change.value)
        others = f", and {counted(len(regressions) - 1, 'more check')} failed" if len(regressions) > 1 else ""
        return f"regression: {_finding(worst)}{others}"
    if results.doubts:
        return f"no verdict: {results.doubts[0].message}"
    if not results.comparisons and not results.history:
        return "passed: this is the first run, so there is nothing to compare with"
    if not results.comparisons:
        return "not compared: the baseline does not match this run"
    if results.undecided:
        worst = max(results.undecided, key=lambda one: one.largest_loss)
        text = f"not shown either way: {_finding(worst)}, and noise could hide {_hidden_loss(worst)}"
    else:
        text = f"no regression of more than {results.max_regression:g}%"
    if gaps := _gaps(results):
        text += f"; not compared with the baseline: {gaps}"
    return text


def _gaps(results: Results) -> str:
    if not results.history:
        return ""
    tonight = results.night().arms
    timed = {one.arm for one in results.comparisons if one.kind == "speed"}
    if not timed:
        return "speed itself"
    untimed = [name for name in {**tonight, **results.history[-1].arms} if name not in timed]
    return f"the speed of {', '.join(untimed)}" if untimed else ""


def _hidden_loss(one: Comparison) -> str:
    change = "a loss" if one.measure == "speed" else "a rise"
    if summary.interval(one.now_over_then) == "unknown" or one.largest_loss > _HUGE_RISE:
        return f"{change} of any size"
    return f"{change} of up to {ceil(one.largest_loss)}%"


def _finding(one: Comparison) -> str:
    size = f"{one.now_over_then.value:.2f}x"
    if one.kind == "limit":
        return f"{one.arm} is over the latency limit"
    if one.measure == "latency":
        subject = f"{one.arm} over that of {one.against}" if one.kind == "ratio" else one.arm
        then = {"version": "the old version's", "drift": f"that of {counted(one.nights, 'night')} ago"}
        return f"the latency of {subject} is {size} " + then.get(one.kind, "the baseline's")
    if one.kind == "ratio":
        return f"the ratio of {one.arm} to {one.against} is {size} the baseline's"
    if one.kind == "drift":
        return f"{one.arm} has drifted to {size} its speed of {counted(one.nights, 'night')} ago"
    if one.kind == "version":
        return f"{one.arm} runs at {size} the old version's speed"
    return f"{one.arm} runs at {size} the baseline's speed"


def table(results: Results) -> Table:
    """Return a table with one row for each check of the gate."""
    if not results.comparisons:
        return []
    rows = [["check", "compared with", "change", "interval of the check", "outcome"]]
    for one in results.comparisons:
        check = f"{one.measure} of {one.arm}"
        compared_with = "the baseline" if one.nights == 1 else f"the last {one.nights} nights"
        if one.kind == "ratio":
            check += f" against {one.against}"
        elif one.kind == "drift":
            check, compared_with = f"drift in {check}", f"{one.nights} nights ago"
        elif one.kind in ("version", "limit"):
            compared_with = "the old version" if one.kind == "version" else "--max-latency"
        outcome = "passed"
        if one.regressed:
            outcome = "a regression"
        elif one in results.undecided:
            outcome = "not shown"
        change = one.now_over_then
        rows.append([check, compared_with, f"{change.value:.2f}x", summary.interval(change), outcome])
    return rows


def baseline_values(results: Results) -> dict[str, float]:
    """Return the baseline's value for each arm, in the measure's own unit."""
    values = {}
    for one in results.comparisons:
        if one.kind == one.measure == "speed":
            tonight = results.night().arms[one.arm].value
            values[one.arm] = tonight / one.change.value if results.measure.is_rate else tonight * one.change.value
    return values


def day(night: Night) -> str:
    return night.date[:10] if night.date else "undated"


def history_table(results: Results) -> Table:
    """Return a table with a row for each night, newest first. Values that compare with this run's get a bar."""
    tonight = results.night()
    nights = [*results.history, tonight]
    alike = {name: history.comparable(nights, tonight, name) for name in tonight.arms}
    top = max((night.arms[name].value for name in alike for night in alike[name]), default=1.0)
    rows = [["night", *tonight.arms, "remark"]]
    for night in reversed(nights):
        cells = []
        for name in tonight.arms:
            cell = summary.figure(night.arms[name].value) if name in night.arms else "-"
            if night in alike[name]:
                filled = round(_BAR_WIDTH * night.arms[name].value / top)
                cell += " " + ("█" * filled).ljust(_BAR_WIDTH, "░")
            cells.append(cell)
        rows.append(["this run" if night is tonight else day(night), *cells, _remark(night, tonight)])
    return rows


def _remark(night: Night, tonight: Night) -> str:
    if history.machine_differences(night.machine, tonight.machine):
        return f"another machine: {night.machine['brand']}"
    if not night.is_like(tonight):
        return "another client"
    return "a regression" if night.regressed else ""
