"""What every report says, whatever its format."""

import shlex
from math import inf
from statistics import median
from typing import NamedTuple

from cpulaunch.bench import doubts, statistics
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.report import rates
from cpulaunch.bench.results import NO_SIZING, Results, mean_latency, mean_of_known, mean_score, mean_value
from cpulaunch.bench.statistics import Ratio
from cpulaunch.console import labelled
from cpulaunch.core.model import Note, counted

_LIMIT_WIDTH = 20
_WIDE_LEAD = 1.1

Table = list[list[str]]  # the first row is the header


class Point(NamedTuple):
    """A candidate that `tune` has tried."""

    name: str
    speed: float  # against the fastest
    latency: float | None
    unbeaten: bool  # no other is both faster and quicker to answer
    value: float


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def with_unit(value: float | None, unit: str) -> str:
    return f"{figure(value)} {unit}".rstrip()


def latency_unit(results: Results) -> str:
    """Return the unit of the latencies, if the program printed one."""
    if not _has_own_figures(results.measure):
        return "s"
    units = {sample.latency_unit for sample in results.every_sample if sample.latency}
    return units.pop() if len(units) == 1 else ""


def _titled(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def value_unit(results: Results) -> str:
    return next((sample.unit for sample in results.every_sample if sample.unit), results.measure.unit)


def titles(results: Results) -> tuple[str, str]:
    """Return the headers of the measure and of the latency."""
    measure = results.measure
    latency = rates.percentile(results) if measure.request else "latency"
    if measure.request and not measure.finds_capacity:
        latency += " at half"
    return _titled(measure.name, value_unit(results)), _titled(latency, latency_unit(results))


def _speed_cells(ratio: Ratio, is_reference: bool) -> list[str]:
    if not ratio.value:
        return ["-", "-"]
    return [f"{ratio.value:.2f}x", "reference" if is_reference else interval(ratio)]


def limit_cell(results: Results, samples: list[Sample]) -> str:
    if results.meets_latency(samples):
        return "-"
    return "over the limit" if results.is_over_limit(samples) else "too few requests"


def _mebibytes(size: int) -> str:
    return f"{max(1, size / 2**20):,.0f} MiB" if size else "-"


def memory_cells(samples: list[Sample]) -> list[str]:
    resident = max(sample.peak_memory_bytes for sample in samples)
    proportional = max(sample.peak_pss_bytes or 0 for sample in samples)
    return [_mebibytes(resident), _mebibytes(proportional)]


def interval(ratio: Ratio) -> str:
    if ratio.low and ratio.high < 1e4:
        return f"{ratio.low:.2f}-{ratio.high:.2f}"
    return "unknown"


def heading(results: Results) -> str:
    machine = results.machine
    quota = f", quota {machine['quota']:g}" if machine["quota"] else ""
    whole_rounds = min((len(scores) for scores in results.scores.values()), default=0)
    rounds = counted(len(results.every_sample), "trial") if results.explored else counted(whole_rounds, "round")
    return f"{machine['brand']}, {counted(machine['allowed_cpus'], 'CPU')}{quota}; {rounds}"


def commands(results: Results) -> list[str]:
    lines = [shlex.join(results.command)]
    if results.older_commit:
        lines.append(f"old: commit {results.older_commit[:10]}")
    elif results.older_command:
        lines.append(f"old: {shlex.join(results.older_command)}")
    lines += [f"{name}: {arm.peer}" for name, arm in results.arms.items() if arm.peer]
    return lines


def axis_title(results: Results) -> str:
    measure = results.measure
    if not (measure.metric or measure.request):
        return "wall time in seconds; lower is faster"
    direction = "higher" if measure.is_rate else "lower"
    return f"{measure.unit or 'the metric'}; {direction} is faster"


def comparison_table(results: Results) -> Table:
    """Return a table with one row for each arm. Columns that would be empty are left out."""
    value_title, latency_title = titles(results)
    speed_columns = "arm", value_title, "speed", "95% interval", latency_title, "limit"
    rows = [[*speed_columns, "CPU s", "memory", "PSS", "switches", "throttled"]]
    for index, (name, ratio) in enumerate(results.ratios().items()):
        samples = results.samples[name]
        throttled = median(sample.throttled_seconds for sample in samples)
        rows.append(
            [
                name,
                figure(results.value(samples)),
                *_speed_cells(ratio, is_reference=index == 0),
                figure(mean_latency(samples)),
                limit_cell(results, samples),
                f"{median(sample.cpu_seconds for sample in samples):.1f}",
                *memory_cells(samples),
                f"{median(sample.involuntary_switches for sample in samples):,.0f}",
                f"{throttled:.2f} s" if throttled else "-",
            ]
        )
    return without_empty_columns(rows)


def without_empty_columns(rows: Table) -> Table:
    """Drop the columns that hold only dashes, except the first. Return no rows if there is only a header."""
    header, *body = rows
    if not body:
        return []
    kept = [index for index in range(len(header)) if index == 0 or any(row[index] != "-" for row in body)]
    return [[row[index] for index in kept] for row in rows]


def points(results: Results) -> list[Point]:
    """List the search's candidates, fastest first."""
    speeds = {name: mean_score(results.samples_of(name)) for name in results.explored}
    found: list[Point] = []
    for name in sorted(speeds, key=lambda name: speeds[name], reverse=True):
        latency = _latency(results.measure, results.samples_of(name))
        unbeaten = latency is not None and all(latency < (faster.latency or inf) for faster in found)
        value = results.value(results.samples_of(name))
        found.append(Point(name, value and speeds[name] / max(speeds.values()), latency, unbeaten, value))
    return found


def _has_own_figures(measure: Measure) -> bool:
    return bool(measure.metric or measure.latency or measure.has_client)


def _latency(measure: Measure, samples: list[Sample]) -> float | None:
    """Return the measured latency. Where only the whole command is timed, its wall time stands in."""
    if _has_own_figures(measure):
        return mean_latency(samples)
    return mean_of_known(sample.wall_seconds for sample in samples)


def rate_table(results: Results) -> Table:
    """Return a table of latency against rate, for the arm whose capacity is reported."""
    points, limit = rates.curves(results).get(results.chosen), results.max_latency or 1.0
    rows = [["requests/s", "requests", f"{rates.percentile(results)} (ms)", f"{results.chosen}, against the limit |"]]
    for point in rates.binned(points) if points else ():
        bar = ("#" * round(_LIMIT_WIDTH * min(2.0, (point.latency or inf) / limit))).ljust(_LIMIT_WIDTH)
        latency = figure(point.latency) if point.latency else "failures"
        if f"p{point.percentile}" != rates.percentile(results):  # A step ends early once it is clearly over.
            latency += f" (p{point.percentile})"
        rows.append([figure(point.rate), f"{point.requests:,}", latency, f"{bar[:_LIMIT_WIDTH]}|{bar[_LIMIT_WIDTH:]}"])
    return without_empty_columns(rows)


def capacity_verdict(results: Results) -> str | None:
    capacity, bounds = results.capacity(results.chosen)
    if not capacity or results.is_busy:
        return None
    at_least = "at least " if any(note.code == doubts.CLIENT_BOUND for note in results.notes) else ""
    spread = f"95% interval {'-'.join(map(figure, bounds))}" if bounds else "too few steps for an interval"
    limit = f"{rates.percentile(results)} within {results.max_latency:g} ms"
    return f"capacity of {results.chosen}: {at_least}{figure(capacity)} requests/s with {limit} ({spread})"


def verdict(results: Results) -> str:
    withheld = (doubts.BUSY, doubts.FEW_REQUESTS) if results.max_latency else (doubts.BUSY,)
    if reasons := [note for note in results.caveats() if note.code in withheld]:
        return f"no verdict: {reasons[0].message}"
    scores = results.contenders
    winner = results.winner
    ranked = sorted(scores, key=lambda name: mean_score(results.samples[name]), reverse=True)
    if winner and len(ranked) == 1:
        return f"winner: {winner}, the only one within the latency limit"
    if winner:
        rival = next(name for name in ranked if name != winner)
        lead = statistics.paired_ratio(scores[winner], scores[rival])
        return f"winner: {winner}, {lead.value:.2f}x as fast as {rival} (95% interval {interval(lead)})"
    if len(ranked) < 2:
        return _verdict_without_rivals(results)
    if min(map(len, scores.values())) < 2:
        return "no clear winner: one round cannot tell a difference from noise"
    tied = [name for name in ranked if not statistics.beats(scores[ranked[0]], scores[name])]
    slower = [name for name in ranked if name not in tied]
    text = f"no clear winner: {', '.join(tied[:-1])} and {tied[-1]} are too close to tell apart"
    if (gap := statistics.paired_ratio(scores[tied[0]], scores[tied[1]]).value) > _WIDE_LEAD:
        text = f"no clear winner: {tied[0]} leads {tied[1]} by {gap:.2f}x, but it takes more rounds to rule out noise"
    if slower:
        verb = "is" if len(slower) == 1 else "are"
        text += f"; {', '.join(slower)} {verb} slower"
    return text


def _verdict_without_rivals(results: Results) -> str:
    measured = results.scores or results.explored
    if len(measured) == 1:
        [name] = measured
        samples = results.samples_of(name)
        if results.meets_latency(samples):
            return capacity_verdict(results) or f"{name}: {with_unit(mean_value(samples), value_unit(results))}"
    if results.scores or len(measured) == 1:
        return "no winner: none is within the latency limit"
    return "no clear winner: the candidates did not meet in fresh rounds"


def remarks(results: Results, verbose: bool = True) -> list[str]:
    """Return a line for each remark. Unless `verbose`, leave out the notes that ask nothing of the user."""
    lines = [f"left out: {name} ({reason})" for name, reason in results.left_out.items()]
    if not results.complete:
        lines.append("incomplete: the run ended early, and this is what it had measured")
    by_remedy: dict[str, list[Note]] = {}
    for note in results.notes:
        if note.code != NO_SIZING and (verbose or note.warning or note.hint or note.code == doubts.REPEATED_BODIES):
            by_remedy.setdefault(note.hint or note.message, []).append(note)
    for notes in by_remedy.values():  # Notes with the same remedy share a line.
        message = "; ".join(note.message for note in notes)
        lines.append(labelled(notes[0]._replace(message=message, warning=any(note.warning for note in notes))))
    return lines


def last_outputs(results: Results) -> list[str]:
    """Return the last line of each candidate that failed. It may hold a secret, so only the terminal shows it."""
    return [f"last output of {name}: {line}" for name, line in results.last_output.items() if line]
