"""What every report says, whatever its format."""

import shlex
from statistics import median
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.results import Results, mean_latency, mean_score, mean_value, typical
from cpulaunch.bench.statistics import Ratio
from cpulaunch.console import labelled
from cpulaunch.core.model import counted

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
    every_arm = [*results.samples.values(), *results.explored.values()]
    units = {sample.latency_unit for samples in every_arm for sample in samples}
    return units.pop() if len(units) == 1 else ""


def _mebibytes(size: int) -> str:
    return f"{max(1, size / 2**20):,.0f} MiB" if size else "-"


def _memory_cells(samples: list[Sample]) -> list[str]:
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
    rounds = counted(whole_rounds, "round")
    return f"{machine['brand']}, {counted(machine['allowed_cpus'], 'CPU')}{quota}; {rounds}"


def commands(results: Results) -> list[str]:
    lines = [shlex.join(results.command)]
    if results.older_command:
        lines.append(f"old: {shlex.join(results.older_command)}")
    return lines


def axis_title(results: Results) -> str:
    measure = results.measure
    if not measure.metric:
        return "wall time in seconds; lower is faster"
    direction = "higher" if measure.is_rate else "lower"
    return f"{measure.unit or 'the metric'}; {direction} is faster"


def comparison_table(results: Results) -> Table:
    """One row an arm. Columns that would be empty are left out."""
    speed_columns = "arm", results.measure.title, "speed", "95% interval", "latency"
    rows = [[*speed_columns, "CPU s", "memory", "PSS", "switches", "throttled"]]
    for index, (name, ratio) in enumerate(results.ratios().items()):
        samples = results.samples[name]
        throttled = median(sample.throttled_seconds for sample in samples)
        is_reference = index == 0
        rows.append(
            [
                name,
                figure(mean_value(samples)),
                f"{ratio.value:.2f}x",
                "reference" if is_reference else interval(ratio),
                figure(mean_latency(samples)),
                f"{median(sample.cpu_seconds for sample in samples):.1f}",
                *_memory_cells(samples),
                f"{median(sample.involuntary_switches for sample in samples):,.0f}",
                f"{throttled:.2f} s" if throttled else "-",
            ]
        )
    return _without_empty_columns(rows)


def _without_empty_columns(rows: Table) -> Table:
    """Drop the columns that hold only dashes, except the first. A header alone is no table."""
    header, *body = rows
    if not body:
        return []
    kept = [index for index in range(len(header)) if index == 0 or any(row[index] != "-" for row in body)]
    return [[row[index] for index in kept] for row in rows]


def points(results: Results) -> list[Point]:
    """List the search's candidates, fastest first."""
    speeds = {name: mean_score(samples) for name, samples in results.explored.items()}
    found: list[Point] = []
    for name in sorted(speeds, key=lambda name: speeds[name], reverse=True):
        latency = _latency(results.measure, results.explored[name])
        unbeaten = latency is not None and all(latency < (faster.latency or 0) for faster in found)
        value = mean_value(results.explored[name])
        found.append(Point(name, speeds[name] / max(speeds.values()), latency, unbeaten, value))
    return found


def _has_own_figures(measure: Measure) -> bool:
    return bool(measure.metric or measure.latency or measure.client)


def _latency(measure: Measure, samples: list[Sample]) -> float | None:
    """Return the measured latency. Where only the whole command is timed, its wall time stands in."""
    if _has_own_figures(measure):
        return mean_latency(samples)
    return typical(sample.wall_seconds for sample in samples)


def search_table(results: Results) -> Table:
    rows = [
        ["workers x threads", "trials", results.measure.title, "of the best", "latency", "memory", "PSS", "trade-off"]
    ]
    for point in points(results):
        samples = results.explored[point.name]
        if not results.meets_latency(samples):
            trade_off = "over the limit"
        elif point.unbeaten:
            trade_off = "unbeaten"
        else:
            trade_off = "-"
        figures = figure(point.value), f"{point.speed:.0%}", figure(point.latency), *_memory_cells(samples)
        rows.append([point.name, str(len(samples)), *figures, trade_off])
    return _without_empty_columns(rows)


def verdict(results: Results) -> str:
    scores = results.contenders
    winner = results.winner
    ranked = sorted(scores, key=lambda name: mean_score(results.samples[name]), reverse=True)
    if winner and len(ranked) == 1:
        return f"winner: {winner}, the only finalist within the latency limit"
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
    if slower:
        verb = "is" if len(slower) == 1 else "are"
        text += f"; {', '.join(slower)} {verb} slower"
    return text


def _verdict_without_rivals(results: Results) -> str:
    measured = results.scores or results.explored
    if len(measured) == 1:
        [name] = measured
        samples = results.samples.get(name) or results.explored[name]
        return f"{name}: {with_unit(mean_value(samples), results.measure.unit)}"
    if results.scores:
        return "no winner: no finalist is within the latency limit"
    return "no clear winner: the candidates did not meet in fresh rounds"


def remarks(results: Results) -> list[str]:
    lines = [f"left out: {name} ({reason})" for name, reason in results.left_out.items()]
    if not results.complete:
        lines.append("incomplete: the run ended early, and this is what it had measured")
    return lines + [labelled(note) for note in results.notes]
