"""What every report says, whatever its format."""

import shlex
from statistics import median
from typing import NamedTuple

from cpulaunch.bench import statistics
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.bench.results import Results, mean_latency, mean_score, typical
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


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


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


def command(results: Results) -> str:
    return shlex.join(results.command)


def comparison_table(results: Results) -> Table:
    """One row an arm. Columns that would be empty are left out."""
    rows = [
        ["arm", results.measure.title, "speed", "95% interval", "latency", "CPU s", "memory", "switches", "throttled"]
    ]
    for index, (name, ratio) in enumerate(results.ratios().items()):
        samples = results.samples[name]
        memory = max(sample.peak_memory_bytes for sample in samples)
        throttled = median(sample.throttled_seconds for sample in samples)
        is_reference = index == 0
        rows.append(
            [
                name,
                figure(typical(sample.value for sample in samples)),
                f"{ratio.value:.2f}x",
                "reference" if is_reference else interval(ratio),
                figure(mean_latency(samples)),
                f"{median(sample.cpu_seconds for sample in samples):.1f}",
                f"{memory / 2**20:,.0f} MiB" if memory else "-",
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
    kept = [0]
    for index in range(1, len(header)):
        if any(row[index] != "-" for row in body):
            kept.append(index)
    return [[row[index] for index in kept] for row in rows]


def points(results: Results) -> list[Point]:
    """List the search's candidates, fastest first."""
    speeds = {name: mean_score(samples) for name, samples in results.explored.items()}
    found: list[Point] = []
    for name in sorted(speeds, key=lambda name: speeds[name], reverse=True):
        latency = _latency(results.measure, results.explored[name])
        unbeaten = latency is not None and all(latency < (faster.latency or 0) for faster in found)
        found.append(Point(name, speeds[name] / max(speeds.values()), latency, unbeaten))
    return found


def _latency(measure: Measure, samples: list[Sample]) -> float | None:
    """Return the measured latency. Where only the whole command is timed, its wall time stands in."""
    if measure.metric or measure.latency or measure.client:
        return mean_latency(samples)
    return typical(sample.wall_seconds for sample in samples)


def search_table(results: Results) -> Table:
    rows = [["workers x threads", "trials", results.measure.title, "of the best", "latency", "trade-off"]]
    for point in points(results):
        samples = results.explored[point.name]
        if not results.meets_latency(samples):
            trade_off = "over the limit"
        elif point.unbeaten:
            trade_off = "unbeaten"
        else:
            trade_off = "-"
        value = figure(typical(sample.value for sample in samples))
        rows.append([point.name, str(len(samples)), value, f"{point.speed:.0%}", figure(point.latency), trade_off])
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
        return "no clear winner: there was nothing to compare"
    if min(map(len, scores.values())) < 2:
        return "no clear winner: one round cannot tell a difference from noise"
    tied = [name for name in ranked if not statistics.beats(scores[ranked[0]], scores[name])]
    slower = [name for name in ranked if name not in tied]
    text = f"no clear winner: {', '.join(tied[:-1])} and {tied[-1]} are too close to tell apart"
    if slower:
        verb = "is" if len(slower) == 1 else "are"
        text += f"; {', '.join(slower)} {verb} slower"
    return text


def remarks(results: Results) -> list[str]:
    lines = [f"left out: {name} ({reason})" for name, reason in results.left_out.items()]
    for one in results.comparisons:
        subject = f"{one.arm} against {one.against}" if one.against else one.arm
        outcome = "a regression" if one.regressed else "no regression"
        lines.append(f"baseline: {subject} is at {one.change.value:.2f}x ({interval(one.change)}): {outcome}")
    if not results.complete:
        lines.append("incomplete: the run ended early, and this is what it had measured")
    return lines + [labelled(note) for note in results.notes]
